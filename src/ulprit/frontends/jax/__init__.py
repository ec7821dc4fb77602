"""JAX: each executable runs as it is, and is judged against its jaxpr, which is evaluated in NumPy."""
