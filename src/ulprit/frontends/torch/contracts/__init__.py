"""What an op promises beside its values: memory, dtypes and derivatives."""
