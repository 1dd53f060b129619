"""Stand-ins for all that surrounds `broker.core`, which move only when a test moves them."""
