"""Workers as Ray actors. Only `driver` and `actor` import Ray, and neither runs in the broker's process."""
