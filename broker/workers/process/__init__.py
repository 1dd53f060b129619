"""A worker as a whole process, in which a source's code behaves as it does in a plain Python process."""
