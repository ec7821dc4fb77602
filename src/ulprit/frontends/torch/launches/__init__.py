"""Triton's launches, which bypass the dispatcher."""
