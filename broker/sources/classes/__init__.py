"""Environments that are plain classes. Users import environment.py, and the rest makes a `Source` of such a class."""
