"""torchax: PyTorch's calls, which it lowers to JAX before any dispatch mode of ours sees them."""
