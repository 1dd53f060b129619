"""Start-up, reload and stop, with no I/O and no clock. `lifecycle.py` opens with the states and rules."""
