"""References that are written in NumPy."""
