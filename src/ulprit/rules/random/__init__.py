"""Random ops, held to their contract from their outputs alone. PyTorch's generators are never touched."""
