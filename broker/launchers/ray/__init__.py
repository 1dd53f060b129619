"""Launches workers as Ray actors, without importing Ray."""
