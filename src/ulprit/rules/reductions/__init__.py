"""Sums, products, moments, norms, distances, extremes and their scans."""
