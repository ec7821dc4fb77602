"""torch.compile: each captured graph runs compiled, and is judged against its own eager run."""
