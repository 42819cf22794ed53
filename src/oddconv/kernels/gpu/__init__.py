"""Kernels on PyTorch tensors."""
