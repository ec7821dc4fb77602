"""Scaled dot-product attention in its fused forms, and the transformer fast paths."""
