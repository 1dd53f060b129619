"""`gym-facade export`: a bundle as a resources server that Gym launches, with its configs and rows."""
