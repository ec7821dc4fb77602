"""Results as plain data: counting them, storing them and showing them."""
