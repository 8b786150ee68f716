"""Code that both the tests and the benchmarks run. This package is not installed."""
