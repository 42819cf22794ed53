"""Building rulebooks, and what the sparse kernels derive from them.

A site is a row (batch, *position), and its key is its index in a row-major grid. The table [taps, outputs] holds the
input row that each tap of each output reads, or -1. `merge` records the plan that builds it:

    `inputs` -> `bounding` -> the checks, and a grid that holds the sites
    input sites -> `reach` -> output sites, for a strided or transposed layer
    both sets of sites -> `site_keys`, `sorting` -> sorted keys -> `first_rows` -> `matching` -> table
    table -> `pairs` -> pairs by input row, for the backward pass
"""
