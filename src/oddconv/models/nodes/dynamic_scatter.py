"""The `DynamicScatter` node: reduce the features of the points in each voxel, as mmcv's layer of that name does."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.kernels.cpu import merging
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common, guards
from oddconv.models.nodes.shared.common import INT32, INT64
from oddconv.models.nodes.shared.inference import axis_of, infer_merged
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.rows import native_rows
from oddconv.models.nodes.shared.sites import check_sites
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import DynamicScatterAttributes

_scatter = Recorded(merging.scatter)


def infer(given: Given, attrs: DynamicScatterAttributes) -> Inferred:
    points = axis_of(given["coords"], 0)
    return [*infer_merged(given, attrs), (ir.DataType.INT32, (points,)), (ir.DataType.INT32, (None,))]


class DynamicScatterStep(NodeStep[DynamicScatterAttributes]):
    def run(self, *arrays: Array) -> Sequence[Array]:
        coords, features = arrays
        check_sites(coords, features)
        out_coords, y, *others = _scatter(coords, common.as_computed(features), mode=self.attrs.mode)
        return out_coords, common.rounded(y, features.dtype), *others


def lower(b: Builder, given: Given, attrs: DynamicScatterAttributes) -> Sequence[ir.Value]:
    """Dropped points and a spare last one get the cell -1 on every axis. That sorts first, and is then cut off."""
    coords = b.Pad(guards.coordinates(b, given["coords"]), [0, 0, 1, 0], -1)
    is_kept = b.ReduceMin(b.Cast(b.GreaterOrEqual(coords, 0), to=INT64), [1])
    cells = b.Sub(b.Mul(b.Add(coords, 1), is_kept), 1)
    distinct, _, group, counts = b.node("Unique", [cells], {"axis": 0}, outputs=4)
    features = b.Pad(b.Cast(given["features"], to=int(ir.DataType.DOUBLE)), [0, 0, 1, 0])
    places = b.Expand(b.Unsqueeze(group, [1]), b.Shape(features))
    shape = b.Concat(b.Shape(counts), b.Shape(features, start=1), axis=0)

    def reduced(values: ir.Value, start: float, reduction: str) -> ir.Value:
        return b.ScatterElements(b.Expand(np.float64(start), shape), places, values, reduction=reduction)

    if attrs.mode == "max":  # which ignores NaN, so those are added afterwards
        only_nans = b.Where(b.Equal(features, features), np.float64(0), features)
        y = b.Add(reduced(features, -np.inf, "max"), reduced(only_nans, 0, "add"))
    else:
        y = reduced(features, 0, "add")
    if attrs.mode == "average":
        y = b.Div(y, b.Unsqueeze(b.Cast(counts, to=int(ir.DataType.DOUBLE)), [1]))
    distinct, y, counts = (b.Slice(each, [1], [2**62], [0]) for each in (distinct, y, counts))
    return [
        b.CastLike(distinct, given["coords"]),
        b.CastLike(y, given["features"]),
        b.Cast(b.Sub(b.Slice(group, [0], [-1]), 1), to=INT32),
        b.Cast(counts, to=INT32),
    ]


def native(n: NativeNode, given: Given, attrs: DynamicScatterAttributes) -> Sequence[ir.Value]:
    return n.finish(*merging.scatter(n.plan, *native_rows(n, given["coords"], given["features"]), mode=attrs.mode))


RECORD = NodeRecord(
    schema.DYNAMIC_SCATTER, floats=("features",), infer=infer, step=DynamicScatterStep, lower=lower, native=native
)
