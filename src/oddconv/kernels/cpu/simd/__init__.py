"""What kernels are built from: one vector type, one tile product, one epilogue, and moves between memory orders."""
