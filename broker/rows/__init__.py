"""Gym's rows, as the facade, the sources and the journal all read them."""
