from benchmarks.layers.peers import main

if __name__ == "__main__":
    main()
