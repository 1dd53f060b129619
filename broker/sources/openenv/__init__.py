"""OpenEnv servers as a source: those that serve an AgentEnv bundle, and plain ones with tools or actions."""
