"""Kernels on PyTorch tensors, in a folder for each operator. `registration` finds them there.

`kernels` has the Triton kernels, bound as the classes `Forward` and `Backward`. `fallback` has the functions `forward`
and `backward` in plain PyTorch, and never imports Triton. A fallback takes any device, dtype and number of axes. It
sums in at least float32, and works tap by tap, so that memory stays a small multiple of the operands'.

In Triton's terms, a *program* is one instance of a kernel in its launch grid, and a *tile* a block of values in
registers. Parameters in capitals are compile-time constants. `p` is the problem, from `oddconv.ops`.
"""
