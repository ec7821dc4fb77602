"""Recurrent networks: fused cells, and whole sequences."""
