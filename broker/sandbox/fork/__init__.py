"""`--sandbox fork`: follows a simple Dockerfile with uv, and forks its Python server for each episode."""
