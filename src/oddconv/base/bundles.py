"""Narrow groups of a convolution, merged into one with a block-diagonal weight until they fill a kernel's tile."""


def bundle_size(groups: int, inputs: int, outputs: int, width: int) -> int:
    """How many groups, each of `inputs` and `outputs` channels, to merge into one of at most `width` channels."""
    most = min(width // max(inputs, outputs), groups)
    return next((size for size in range(most, 1, -1) if groups % size == 0), 1)
