"""Terminal and coding tasks in Harbor's format. We read it ourselves, and a test holds that to Harbor's own package."""
