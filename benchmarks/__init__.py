"""Benchmarks beside stock JAX and PyTorch. `python -m benchmarks` prints the tables."""
