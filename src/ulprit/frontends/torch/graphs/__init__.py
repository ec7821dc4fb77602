"""A PyTorch function recorded on a tape, and translated into a `Graph`."""
