"""Seeing why rollouts wait: advice, the terminal view, the web page and metrics, all drawn from one status."""
