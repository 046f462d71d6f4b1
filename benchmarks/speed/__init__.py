"""Speed benchmarks against baseline implementations. `make bench` runs them."""
