"""Depthwise transposed convolution."""
