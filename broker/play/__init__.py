"""What happens to one episode in its slot, with no I/O and no clock. Start with `play.py`."""
