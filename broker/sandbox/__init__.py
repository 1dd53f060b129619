"""Episodes with files, processes and a network of their own, with no Docker, daemon or root.

`container` runs any image, and `fork` starts a Python server in a fraction of the time. Neither knows of any source.
An image's own Python reads this file, so it imports nothing.
"""

FORK = "fork"
CONTAINER = "container"
"""Their names, for `--sandbox`."""
