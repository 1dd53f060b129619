"""The worker, which plays episodes, and the launchers that keep workers running."""
