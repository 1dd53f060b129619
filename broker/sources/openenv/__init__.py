"""OpenEnv servers as a source: those that serve an AgentEnv bundle, and plain ones with MCP tools."""

from broker.sources.openenv.source import OpenEnvSource

__all__ = ["OpenEnvSource"]
