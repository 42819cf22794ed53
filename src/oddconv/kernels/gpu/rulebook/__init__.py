"""Rulebooks, and the other arrangements of their tables that sparse layers read.

A site is a row (batch, *position), and its key is its index in a row-major grid. `sites.build` leads the way:

    input sites -> `keys` -> sorted keys
    input sites -> `outputs` -> output sites, for a strided or transposed layer
    both -> `kernels` -> table [taps, outputs] of input rows or -1
    table -> `schedule` for the product; `tables` for the backward pass
"""
