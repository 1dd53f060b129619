"""Ending and removing whatever a worker leaves behind."""
