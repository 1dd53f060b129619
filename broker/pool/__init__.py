"""Admission, fairness, warmth and expiry, as decisions without I/O. `pool.py` states the rules."""
