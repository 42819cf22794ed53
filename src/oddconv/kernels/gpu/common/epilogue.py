"""`ops.epilogue` in a Triton kernel. Each kernel adds the residual itself, as it lies like the kernel's output."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Operands
from oddconv.kernels.gpu.launching import Tile, Tiles, device_function


class PerChannel(NamedTuple):
    bias: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None


PER_CHANNEL = PerChannel._fields


def per_channel(operands: Operands) -> PerChannel:
    return PerChannel._make([None if x is None else x.contiguous() for x in map(operands.get, PER_CHANNEL)])


@device_function
def _row(values: Tile, channel: Tile, exists: Tile) -> Tile:
    return tl.load(values + channel, exists, 1.0).to(tl.float32)[None, :]


@device_function
def normalised(
    sums: Tile, columns: Tiles, bias: Tile, mean: Tile, variance: Tile, scale: Tile, shift: Tile, eps: Tile
) -> Tile:
    """`columns` has the channel of each column of `sums`, and whether it exists."""
    channel, exists = columns
    if bias is not None:
        sums += _row(bias, channel, exists)
    if mean is not None:
        sums -= _row(mean, channel, exists)
    if variance is not None:
        sums /= tl.sqrt_rn(_row(variance, channel, exists) + eps)
    if scale is not None:
        sums *= _row(scale, channel, exists)
    if shift is not None:
        sums += _row(shift, channel, exists)
    return sums


@device_function
def relu(values: Tile) -> Tile:
    """`tl.maximum` would turn a NaN into zero."""
    return tl.where(values < 0, 0.0, values)
