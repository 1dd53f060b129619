"""Keeps workers running, from the broker's process. A launcher only starts and ends them, and they dial in."""
