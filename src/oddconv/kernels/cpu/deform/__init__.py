"""Deformable convolution, and the sampling that it shares with aggregation."""
