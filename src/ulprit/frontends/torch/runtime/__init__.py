"""What the check asks of PyTorch: hooks, schemas, tensors, devices and switches."""
