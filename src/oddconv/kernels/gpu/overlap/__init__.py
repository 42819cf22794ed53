"""The areas that rotated rectangles share, by the method of `kernels.cpu.simd.rectangles`."""
