"""What runs under Ray: a job's driver, and its actors. Only those two import Ray."""
