"""The `Voxelize` node: hard voxelisation, as spconv's `PointToVoxel` and mmcv's `Voxelization` do it."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.voxels.cells import fixed_grid
from oddconv.kernels.cpu.voxels.padding import hard_voxels
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common, guards
from oddconv.models.nodes.shared.common import INT32, arange, number_or_missing
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.nodes.shared.voxels import check_grid, checked_points, lowered_cells, native_points
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import VoxelizeAttributes


def check(given: Given, attrs: VoxelizeAttributes) -> None:
    check_grid(given, attrs)
    for name, cap in (("max_voxels", attrs.max_voxels), ("max_points", attrs.max_points)):
        if cap < 1:
            raise ValueError(f"{name} must be at least 1, got {cap}")


def infer(given: Given, attrs: VoxelizeAttributes) -> Inferred:
    points = given["points"]
    return [
        (points.dtype, (None, attrs.max_points, axis_of(points, 1))),
        (ir.DataType.INT32, (None, len(attrs.grid))),
        (ir.DataType.INT32, (None,)),
        (ir.DataType.INT64, (axis_of(points, 0),)),
    ]


def _record(plan: Plan, points: View, attrs: VoxelizeAttributes) -> list[View]:
    grid = fixed_grid(plan, attrs.origin, attrs.voxel_size, attrs.grid, points.dtype)
    return hard_voxels(plan, points, grid, attrs.max_voxels, attrs.max_points)


class VoxelizeStep(NodeStep[VoxelizeAttributes]):
    def __init__(self, node: ir.Node, attrs: VoxelizeAttributes) -> None:
        super().__init__(node, attrs)
        self._call = Recorded(lambda plan, points: _record(plan, points, attrs))

    def run(self, *arrays: Array) -> Sequence[Array]:
        voxels, *others = self._call(checked_points(arrays[0], self.attrs))
        return voxels.astype(arrays[0].dtype, copy=False), *others


def lower(b: Builder, given: Given, attrs: VoxelizeAttributes) -> Sequence[ir.Value]:
    """One `Unique` numbers the keys as they first appear, and a second sorts the points by voxel, for their places.

    A spare key of -1 comes first, so the points with no cell are group 0, and no tensor is empty.
    """
    columns, inside = lowered_cells(b, given, attrs)
    keys = number_or_missing(b, common.row_major(b, columns, list(map(b.const, attrs.grid[-2::-1]))), [inside])
    keys = b.Concat([-1], guards.with_wide_integers(b, keys, "voxels"), axis=0)
    _, first, group, sizes = b.node("Unique", [keys], {"sorted": 0}, outputs=4)
    length = b.Shape(keys)
    _, _, rank = b.node("Unique", [b.Add(b.Mul(group, length), arange(b, length))], outputs=3)
    place = b.Sub(rank, b.Gather(b.CumSum(sizes, 0, exclusive=1), group))

    end = [min(attrs.max_voxels, 2**62) + 1]
    first = b.Sub(b.Slice(first, [1], end), 1)
    count = b.Shape(first)
    voxel = b.Sub(group, 1)
    is_kept = common.within(b, voxel, 0, count)
    slot = number_or_missing(
        b, b.Add(b.Mul(voxel, attrs.max_points), place), [is_kept, b.Less(place, attrs.max_points)]
    )
    empty = b.Expand(-1, b.Add(b.Mul(count, attrs.max_points), 1))  # the spare slot at the end takes what is dropped
    rows = b.Slice(b.ScatterElements(empty, slot, b.Sub(arange(b, length), 1)), [0], [-1])
    return [
        common.take_rows(b, given["points"], common.reshape(b, rows, count, attrs.max_points)),
        b.Cast(b.Concat(*(b.Unsqueeze(b.Gather(column, first), [1]) for column in columns), axis=1), to=INT32),
        b.Cast(b.Min(b.Slice(sizes, [1], end), min(attrs.max_points, 2**31 - 1)), to=INT32),
        b.Slice(number_or_missing(b, voxel, [is_kept]), [1], length),
    ]


def native(n: NativeNode, given: Given, attrs: VoxelizeAttributes) -> Sequence[ir.Value]:
    return n.finish(*_record(n.plan, native_points(n, given, attrs), attrs))


RECORD = NodeRecord(
    schema.VOXELIZE, check=check, floats=("points",), infer=infer, step=VoxelizeStep, lower=lower, native=native
)
