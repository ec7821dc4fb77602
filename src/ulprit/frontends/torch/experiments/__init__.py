"""PyTorch's side of a diagnosis: a failing op as a trial, a trial as source code, and a safe place to run it."""
