"""PyTorch: each dispatched op becomes a `Call`, and each compiled graph or reference a `Graph`."""
