"""A PyTorch function recorded as a list of ops, and played back in float64 for `ulprit.judging.jitter`."""
