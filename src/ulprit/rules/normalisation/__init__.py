"""Softmax and the normalisation layers, with their backward ops."""
