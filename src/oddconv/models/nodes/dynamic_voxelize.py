"""The `DynamicVoxelize` node: each point's cell, as in mmcv's dynamic voxelisation."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.voxels.cells import dynamic_voxels, fixed_grid
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import guards
from oddconv.models.nodes.shared.common import INT32, number_or_missing
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.nodes.shared.voxels import check_grid, checked_points, lowered_cells, native_points
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import GridAttributes


def infer(given: Given, attrs: GridAttributes) -> Inferred:
    return [(ir.DataType.INT32, (axis_of(given["points"], 0), len(attrs.grid)))]


def _record(plan: Plan, points: View, attrs: GridAttributes) -> list[View]:
    return [dynamic_voxels(plan, points, fixed_grid(plan, attrs.origin, attrs.voxel_size, attrs.grid, points.dtype))]


class DynamicVoxelizeStep(NodeStep[GridAttributes]):
    def __init__(self, node: ir.Node, attrs: GridAttributes) -> None:
        super().__init__(node, attrs)
        self._call = Recorded(lambda plan, points: _record(plan, points, attrs))

    def run(self, *arrays: Array) -> Sequence[Array]:
        return self._call(checked_points(arrays[0], self.attrs))


def lower(b: Builder, given: Given, attrs: GridAttributes) -> Sequence[ir.Value]:
    columns, inside = lowered_cells(b, given, attrs)
    cells = b.Concat(*(b.Unsqueeze(number_or_missing(b, column, [inside]), [1]) for column in columns), axis=1)
    return [b.Cast(guards.with_wide_integers(b, cells, "voxels"), to=INT32)]


def native(n: NativeNode, given: Given, attrs: GridAttributes) -> Sequence[ir.Value]:
    return n.finish(*_record(n.plan, native_points(n, given, attrs), attrs))


RECORD = NodeRecord(
    schema.DYNAMIC_VOXELIZE,
    check=check_grid,
    floats=("points",),
    infer=infer,
    step=DynamicVoxelizeStep,
    lower=lower,
    native=native,
)
