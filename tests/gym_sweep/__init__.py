"""Plays each resources server in the installed nemo-gym directly and through the broker, and compares the two."""
