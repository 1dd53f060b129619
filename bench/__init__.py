"""Load benchmarks of the broker beside its peers. docs/performance.md gives the method."""
