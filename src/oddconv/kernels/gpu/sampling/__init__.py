"""Bilinear sampling, on which deformable convolution and aggregation are both built."""
