"""Ops over the spatial axes of signals, images and volumes: convolution, pooling, resampling and padding."""
