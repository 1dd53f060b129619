"""The broker: one pool of episodes, shared by every trainer that dials it."""
