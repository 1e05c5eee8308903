"""What the tests, the benchmarks and the nox sessions share."""
