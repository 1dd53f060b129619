"""A model plays a bundle, with no Gym between: as Gym's agent would, and into a file such as Gym would write."""
