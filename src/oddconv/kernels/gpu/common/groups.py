"""Merging narrow convolution groups into wider *bundles*, so that they fill a tensor-core tile.

Weights are [taps, groups, inputs, outputs]. Neighbouring groups become one with a block-diagonal weight.
The zeros cost little: such layers are bound by their gathers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.base.bundles import bundle_size

_WIDTH = 32


class Bundles(NamedTuple):
    """The shape of a weight whose groups are merged."""

    taps: int
    groups: int
    inputs: int
    outputs: int


def bundles_of(taps: int, groups: int, channels: int, out_channels: int) -> Bundles:
    count = groups // bundle_size(groups, channels // groups, out_channels // groups, _WIDTH)
    return Bundles(taps, count, channels // count, out_channels // count)


def bundled(weight: Tensor) -> Tensor:
    """Merge the groups of a weight [taps, groups, inputs, outputs] into block-diagonal bundles."""
    taps, groups, inputs, outputs = weight.shape
    size = bundle_size(groups, inputs, outputs, _WIDTH)
    if size == 1:
        return weight
    merged = weight.new_zeros(taps, groups // size, size * inputs, size * outputs)
    _diagonal(merged, size).copy_(weight.unflatten(1, (-1, size)))
    return merged


def unbundled(partials: Tensor, groups: int) -> Tensor:
    """The gradient of the original weight, from parts [parts, ...] of the bundled one's, summed in a fixed order."""
    merged = torch.sum(partials, 0)
    size = groups // merged.shape[1]
    return merged if size == 1 else _diagonal(merged, size).flatten(1, 2)


def _diagonal(merged: Tensor, size: int) -> Tensor:
    """The view [taps, bundles, size, inputs, outputs] of the blocks on the diagonal."""
    blocks: Tensor = merged.unflatten(3, (size, -1)).unflatten(2, (size, -1))
    return blocks.diagonal(dim1=2, dim2=4).movedim(-1, 2)
