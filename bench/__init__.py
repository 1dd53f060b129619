"""Load benchmarks of the broker beside its peers. docs/benchmarks.md gives the method."""
