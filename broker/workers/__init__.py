"""The worker: a process that dials the broker and plays episodes."""
