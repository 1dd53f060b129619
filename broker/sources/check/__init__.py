"""Exercising a source without a model: the compliance suite, and the trial behind `episode-broker check`."""
