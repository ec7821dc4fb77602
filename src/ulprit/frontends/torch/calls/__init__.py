"""One eager call: its arguments as they were, its results, and its record."""
