"""An example bundle, and the scripts that write it and play it."""
