"""What the two voxelising nodes share: their grid, their input's checks, and the cell arithmetic in standard ONNX."""

import math

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array, Shape
from oddconv.kernels.cpu.runtime.views import View
from oddconv.models.nodes.record import Given
from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.assertions import require
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import GridAttributes


def check_grid(given: Given, attrs: GridAttributes) -> None:
    axes = len(attrs.grid)
    if not 1 <= axes <= 4 or not all(0 < size < 2**31 for size in attrs.grid) or math.prod(attrs.grid) >= 2**62:
        raise ValueError(f"grid must be 1 to 4 sizes from 1 to 2**31 - 1, with under 2**62 cells, got {attrs.grid}")
    if len(attrs.origin) != axes or not all(map(math.isfinite, attrs.origin)):
        raise ValueError(f"origin must be {axes} finite numbers, one for each axis of the grid, got {attrs.origin}")
    if len(attrs.voxel_size) != axes or not all(0 < size < math.inf for size in attrs.voxel_size):
        raise ValueError(f"voxel_size must be {axes} positive sizes, got {attrs.voxel_size}")


def _wrong_shape(attrs: GridAttributes, shape: Shape | str) -> str:
    return f"points must be rows that begin with their {len(attrs.grid)} coordinates, got the shape {shape}"


def checked_points(points: Array, attrs: GridAttributes) -> Array:
    """The points in the dtype of the arithmetic."""
    if points.ndim != 2 or points.shape[1] < len(attrs.grid):
        raise ValueError(_wrong_shape(attrs, points.shape))
    return common.as_computed(points)


def native_points(n: NativeNode, given: Given, attrs: GridAttributes) -> View:
    points = n.input("points", given["points"], (None, graphs.size(given["points"], 1)))
    n.plan.require(points.shape[1] >= len(attrs.grid), _wrong_shape(attrs, "({}, {})"), *points.shape)
    return points


def lowered_cells(b: Builder, given: Given, attrs: GridAttributes) -> tuple[list[ir.Value], ir.Value]:
    """Each point's cell, as int64 columns [n] in the order (z, y, x), and whether it has one. If not, they are 0."""
    points = common.widened(b, given, "points")["points"]
    rank = b.Shape(b.Shape(points))
    cells = []
    conditions = []
    for axis, (origin, voxel_size, size) in enumerate(zip(attrs.origin, attrs.voxel_size, attrs.grid, strict=True)):
        index = require(b, b.const(axis), b.Equal(rank, 2), "points must have two axes")
        moved = b.Sub(b.Gather(points, index, axis=1), b.like(origin, points))
        # A divisor of the full length stays one. An optimiser may turn a constant into a product with its reciprocal.
        cell = b.Div(moved, b.Expand(b.like(voxel_size, points), b.Shape(moved)))
        cell = b.Cast(cell, to=int(ir.DataType.DOUBLE))
        inside = b.And(b.GreaterOrEqual(cell, np.float64(0)), b.Less(cell, np.float64(size)))
        cells.append(b.Cast(b.Where(inside, cell, np.float64(0)), to=common.INT64))
        conditions.append(inside)
    return cells[::-1], common.every(b, conditions)
