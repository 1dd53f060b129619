"""The `episode-broker` command."""
