"""A function of PyTorch, recorded for its shadow."""
