"""Sparse pooling."""
