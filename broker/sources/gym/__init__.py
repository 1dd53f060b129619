"""Existing NeMo Gym resources servers as a source."""

from broker.sources.gym.source import GymSource

__all__ = ["GymSource"]
