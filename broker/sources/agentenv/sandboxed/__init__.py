"""`--sandbox fork` and `container` for an AgentEnv bundle: each deploy of an MCP server env is a sandbox of ours.

Call `take_over` before the bundle is prepared, and play its tasks inside `serving`.
"""
