"""The networks, data and timer that the examples, notebooks, benchmarks and tests share."""
