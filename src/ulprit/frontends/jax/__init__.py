"""JAX: each executable runs as it is, and its jaxpr becomes a `Graph`."""
