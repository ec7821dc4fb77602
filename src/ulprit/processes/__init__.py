"""Children, signals and ranks: what depends on the operating system."""
