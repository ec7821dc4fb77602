"""One op against the error bounds of its rule."""
