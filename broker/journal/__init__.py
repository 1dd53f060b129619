"""The journal: every episode's events, in one append-only SQLite table."""
