"""The fused epilogue (`ops.epilogue`) in Triton: bias, batch norm and ReLU.

Each kernel adds the residual itself, since that has the layout of the kernel's output.
"""

from collections.abc import Callable

import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Call, Operands
from oddconv.kernels.gpu.launching import Tile, Tiles, device_function
from oddconv.ops.epilogue import NORM

PER_CHANNEL = ("bias", *NORM)
NO_EPILOGUE = dict.fromkeys(PER_CHANNEL)  # for a kernel to be configured with; `per_channel` then gives what there is


def per_channel(call: Call) -> Callable[[Operands], dict[str, Tensor]]:
    """A function that picks a call's bias and batch norm vectors from its operands, made contiguous."""
    given = [name for name in PER_CHANNEL if name in call.layouts]
    return lambda operands: {name: operands[name].contiguous() for name in given}


@device_function
def _row(values: Tile, channel: Tile, exists: Tile) -> Tile:
    return tl.load(values + channel, exists, 1.0).to(tl.float32)[None, :]


@device_function
def normalised(
    sums: Tile, columns: Tiles, bias: Tile, mean: Tile, variance: Tile, scale: Tile, shift: Tile, eps: Tile
) -> Tile:
    """Apply the bias and the batch norm to a tile of sums [rows, channels].

    `columns` has the channel of each column of `sums`, and whether it exists.
    """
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
    """ReLU that keeps NaN, which `tl.maximum` would turn into zero."""
    return tl.where(values < 0, 0.0, values)
