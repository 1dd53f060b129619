"""Load benchmarks of the broker beside its peers. README.md gives the method."""
