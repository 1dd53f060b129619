"""HTTP's own business: processes, connections, descriptors and who may call. Nothing here knows of episodes."""
