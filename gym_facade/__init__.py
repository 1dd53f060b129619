"""The facade: NeMo Gym's HTTP routes, translated into requests to a broker."""
