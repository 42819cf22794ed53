"""Sampling an image at fractional positions, in standard ONNX: a `Gather` for each corner."""

import itertools

import onnx_ir as ir

from oddconv.base.window import Window
from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.common import FLOAT, INT64, lengths, reshape
from oddconv.models.onnx_tools.builder import Builder


def origins(b: Builder, out: list[ir.Value], w: Window, axis: int) -> ir.Value:
    """The start of each output's window on one axis, o * stride, shaped to broadcast along that axis."""
    return b.Reshape(b.Mul(common.arange(b, out[axis]), w.stride[axis]), [-1, *[1] * (w.rank - 1 - axis)])


def sample(
    b: Builder, x: ir.Value, groups: int, positions: list[ir.Value], mask: ir.Value | None, border: str
) -> ir.Value:
    """Sample x [N, C, *size] at `positions`, one [N, G, taps, *out] for each axis, and multiply by the mask.

    The result is [N, G, taps, *out, C / G].
    """
    rank = len(positions)
    batch, channels, *size = lengths(b, x, rank + 2)
    images = b.Mul(batch, [groups])
    per_group = b.Div(channels, [groups])
    cells = common.product(b, size)
    pixels = b.Transpose(reshape(b, x, images, per_group, cells), perm=[0, 2, 1])
    pixels = reshape(b, pixels, b.Mul(images, cells), per_group)
    image = reshape(b, common.arange(b, images), batch, groups, *[1] * (rank + 1))
    axes = [_corners(b, position, length, x, border) for position, length in zip(positions, size, strict=True)]
    total = None
    for corner in itertools.product(*axes):
        indices, inside, shares = zip(*corner, strict=True)
        pixel = common.number_or_missing(b, common.row_major(b, [image, *indices], size), inside)
        share = common.product(b, [*shares, mask] if mask else shares)
        term = b.Mul(common.take_rows(b, pixels, pixel), b.Unsqueeze(share, [-1]))
        total = term if total is None else b.Add(total, term)
    assert total is not None
    return total


def _corners(
    b: Builder, position: ir.Value, length: ir.Value, x: ir.Value, border: str
) -> list[tuple[ir.Value, ir.Value, ir.Value]]:
    """(index, in-bounds flag, interpolation weight) of the two pixels around a position on one axis."""
    end = b.Cast(length, to=int(x.dtype or FLOAT))
    near = common.within(b, position, b.like(0 if border == "edge" else -1, x), end)
    position = b.Where(near, position, b.like(0, x))
    floor = b.Floor(position)
    low = b.Cast(floor, to=INT64)
    fraction = b.Sub(position, floor)
    high = b.Min(b.Add(low, 1), b.Sub(length, 1)) if border == "edge" else b.Add(low, 1)
    sides = ((low, b.Sub(b.like(1, x), fraction)), (high, fraction))
    return [(index, b.And(near, common.within(b, index, 0, length)), share) for index, share in sides]
