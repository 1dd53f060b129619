"""A source as it was at one time: its version, and the snapshot of its files."""
