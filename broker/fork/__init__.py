"""The `fork` sandbox: plays a Python server that has a Dockerfile, with no Docker. It knows nothing of AgentEnv."""

FORK = "fork"
"""Its name, for `--sandbox`."""
