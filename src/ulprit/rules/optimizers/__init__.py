"""Ops that update a whole list of tensors for one training step."""
