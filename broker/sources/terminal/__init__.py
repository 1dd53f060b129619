"""A model with a shell in a container, and tests that it cannot see. Harbor's tasks and Python classes both use it.

Whatever a command does is the model's doing, and comes back to it as text. Only the host's failures are raised.
"""
