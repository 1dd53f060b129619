"""Existing NeMo Gym resources servers as a source."""
