"""What the built-in sources share, to forward a model's calls to an environment's server and read the answers."""
