"""Gym's own agent and environment server, made to play a masked rollout again.

Some trainers take a mask for a reward of 0, and in others it still moves its group's baseline.
"""
