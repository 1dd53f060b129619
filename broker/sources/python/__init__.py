"""A `python:` source: which modules are its own, and how they are imported from its snapshot."""
