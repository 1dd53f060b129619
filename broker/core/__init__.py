"""The whole broker with no I/O and no clock: frames and the time go in, and frames come out. Start with `core.py`."""
