"""The numerical core: error bounds, comparison and the judge. It imports no framework."""
