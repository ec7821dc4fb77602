"""A run's calls on disk, for `ulprit diff`."""
