"""Two recorded functions in float64, where rounding vanishes and values identify tensors."""
