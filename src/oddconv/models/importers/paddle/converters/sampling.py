"""Sampling an image at given positions: on a grid, or within boxes."""

import functools
import itertools
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters import regions
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import TypedBuilder, dims_of, dtype_of


class _Tap(NamedTuple):
    """A neighbour of every position, along one axis."""

    place: ir.Value
    weight: ir.Value


@converts("grid_sampler/grid_sample", "X Grid", "Output")
def grid_sample(op: OpCall) -> ir.Value:
    """`grid_sample`. In nearest mode a tie goes to the later pixel up to Paddle 3.1, and to the even one since."""
    b = op.b
    x = op.tensor("X")
    grid = op.tensor("Grid")
    mode = op.choice(("bilinear", "nearest"), "mode")
    corners = op.flag("align_corners", default=True)
    border = op.choice(("zeros", "border", "reflection"), "padding_mode")
    rank = len(dims_of(x, 4, 5)) - 2
    if mode == "bilinear" and rank == 2 and x.dtype != DataType.DOUBLE:
        return b.GridSample(x, grid, mode=mode, padding_mode=border, align_corners=corners)
    one = b.like(1, x)
    axes = []
    for axis in range(rank):  # the grid lists the last axis first
        size = b.cast(b.size(x, 2 + axis), dtype_of(x))
        position = _pixels(b, b.Gather(grid, rank - 1 - axis, axis=-1), size, border, corners)
        if mode == "nearest":
            axes.append([_Tap(b.round(position, to_even=op.since(3, 2)), one)])
        else:
            fraction = b.Sub(position, low := b.Floor(position))
            axes.append([_Tap(low, b.Sub(one, fraction)), _Tap(b.Add(low, one), fraction)])
    return functools.reduce(b.Add, (_weighted(b, x, taps) for taps in itertools.product(*axes)))


def _pixels(b: TypedBuilder, position: ir.Value, size: ir.Value, border: str, corners: bool) -> ir.Value:
    """Convert positions in -1..1 to pixels, and clamp or reflect them into the image unless `border` is "zeros"."""
    zero, half, one = (b.like(number, size) for number in (0, 0.5, 1))
    last = b.Sub(size, one)
    span, margin = (last, zero) if corners else (size, half)
    position = b.Mul(b.Add(position, one), b.Mul(span, half))
    if border == "reflection":
        period = b.Max(b.Add(span, span), one)
        rest = b.Mod(b.Abs(position), period, fmod=1)
        position = b.Min(rest, b.Sub(period, rest))
    position = b.Sub(position, margin)
    return position if border == "zeros" else b.Clip(position, zero, last)


def _weighted(b: TypedBuilder, x: ir.Value, taps: tuple[_Tap, ...]) -> ir.Value:
    """x at one tap of each axis, times their weights. Outside the image it is zero."""
    cell = b.const(0)
    inside = b.const(True)
    for axis, (place, _) in enumerate(taps):
        size = b.size(x, 2 + axis)
        within = b.And(b.GreaterOrEqual(place, b.like(0, x)), b.Less(place, b.cast(size, dtype_of(x))))
        cell = b.Add(b.Mul(cell, size), b.cast(b.Where(within, place, b.like(0, x)), DataType.INT64))
        inside = b.And(inside, within)
    leading = b.Shape(x, end=2)
    cells = b.Expand(b.Reshape(cell, [0, 1, -1]), b.vector([leading, 1]))
    values = b.GatherElements(b.Reshape(x, [0, 0, -1]), cells, axis=2)
    values = b.Reshape(values, b.vector([leading, b.Shape(cell, start=1)]))
    weight = b.Expand(functools.reduce(b.Mul, (tap.weight for tap in taps)), b.Shape(cell))
    return b.Where(b.Unsqueeze(inside, [1]), b.Mul(values, b.Unsqueeze(weight, [1])), b.like(0, x))


@converts("affine_grid", "Theta output_shape", "Output")
def affine_grid(op: OpCall) -> ir.Value:
    b = op.b
    theta = op.tensor("Theta")
    shape = op.vector("OutputShape", "output_shape")
    rank = dims_of(theta, 3)[1]
    corners = op.flag("align_corners", default=True)
    if rank not in (2, 3):
        raise ValueError(f"theta of shape {list(dims_of(theta))} should be [N, 2, 3] or [N, 3, 4]")
    one = b.like(1, theta)
    sizes = b.Slice(shape, [2], [2 + rank])
    columns = [one]
    for axis in range(rank):
        size = b.cast(b.Gather(sizes, axis), dtype_of(theta))
        doubled = b.Mul(b.Range(b.like(0, theta), size, one), b.like(2, theta))
        share = b.Div(doubled, b.Max(b.Sub(size, one), one)) if corners else b.Div(b.Add(doubled, one), size)
        columns.insert(0, b.Reshape(b.Sub(share, one), [-1] + [1] * (rank - 1 - axis)))
    points = b.Concat(*(b.Reshape(b.Expand(column, sizes), [-1, 1]) for column in columns), axis=1)
    return b.Reshape(b.MatMul(points, b.Transpose(theta, perm=[0, 2, 1])), b.vector([0, sizes, rank]))


@converts("roi_align", "X ROIs RoisNum")
def roi_align(op: OpCall) -> ir.Value:
    """`roi_align`. The boxes are grouped by image, and `RoisNum` says how many each image has."""
    b = op.b
    x = op.tensor("X")
    boxes = op.tensor("ROIs")
    b.label += " (it needs a count for each image, and as many boxes as their sum)"
    counts = b.Reshape(op.index("RoisNum"), b.Shape(x, end=1), allowzero=1)
    images = b.Reshape(regions.owners(b, counts, b.size(boxes, 0)), b.ReduceSum(counts), allowzero=1)
    b.label = "roi_align"
    return b.RoiAlign(
        x,
        boxes,
        images,
        output_height=op.integer("pooled_height", least=1),
        output_width=op.integer("pooled_width", least=1),
        spatial_scale=float(op.number("spatial_scale")),
        sampling_ratio=max(op.integer("sampling_ratio"), 0),
        coordinate_transformation_mode="half_pixel" if op.flag("aligned") else "output_half_pixel",
    )
