"""Formats, values with error bounds, sums, and errors measured against those bounds."""
