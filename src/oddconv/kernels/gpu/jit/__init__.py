"""The Triton kernels, each module with the host code that launches them.

Tiles follow from channel counts and dtypes alone, so nothing is tuned at run time. In every kernel, capitals
mark what is compiled in, and a parameter of type `Size` is never specialised: a new point count, batch or
image size reuses the compiled code. Grids have one axis, the only one that CUDA lets grow to 2**31.
"""
