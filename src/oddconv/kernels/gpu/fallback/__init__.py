"""Every operator in plain PyTorch, for any device, dtype and number of axes.

Sums are at least float32. The work goes tap by tap, so that memory stays a small multiple of the operands'.
"""
