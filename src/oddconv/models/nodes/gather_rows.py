"""The `GatherRows` node: the features of listed rows, or their weighted sum. A row of -1 gives zeros.

features [n, C], rows [m, k] -> y [m, k, C], or with weights [m, k] -> y [m, C].
"""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.dispatch.caller import Caller
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import clouds, common
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.assertions import require, require_all
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import Attributes
from oddconv.ops.points import GATHER


def infer(given: Given, attrs: Attributes) -> Inferred:
    clouds.check_axes(given, "features", "n", "channels")
    clouds.check_integers(given, "rows", "m", "k")
    queries, k = (axis_of(given["rows"], axis) for axis in range(2))
    clouds.check_axes(given, "weights", "m" if queries is None else queries, "k" if k is None else k)
    clouds.check_one_dtype(given, "features", "weights")
    channels = axis_of(given["features"], 1)
    return [(given["features"].dtype, (queries, channels) if "weights" in given else (queries, k, channels))]


class GatherRowsStep(clouds.PointStep[Attributes]):
    _call = Caller(GATHER)

    def run(self, *arrays: Array) -> Sequence[Array]:
        y = self._call(self.operands(arrays, "features", "rows", "weights"), {})
        return (common.rounded(y, arrays[0].dtype),)


def lower(b: Builder, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    wide = common.widened(b, given, "features", "weights")
    rows = clouds.guarded(b, b.Cast(given["rows"], to=common.INT64))
    shape = b.Shape(rows)
    rows = require(b, rows, b.Equal(b.Size(shape), 2), "rows must have two axes")
    is_inside = common.within(b, rows, -1, b.Shape(wide["features"], end=1))
    rows = require_all(b, rows, is_inside, "rows must be -1, or from 0 to below the rows of features")
    if "weights" in given:
        rows = require_all(b, rows, b.Equal(b.Shape(wide["weights"]), shape), "weights must have the shape of rows")
    y = common.take_rows(b, wide["features"], rows)
    if "weights" in given:
        weights = b.Where(b.Less(rows, 0), b.like(0, wide["weights"]), wide["weights"])
        y = b.ReduceSum(b.Mul(y, b.Unsqueeze(weights, [2])), [1], keepdims=0)
    return [y if wide["features"].dtype == given["features"].dtype else common.finish(b, y, {}, given["features"])]


def native(n: NativeNode, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    from oddconv.kernels.cpu.gather import gather

    features = n.input("features", given["features"], (None, graphs.size(given["features"], 1)))
    rows = n.input("rows", given["rows"], (None, None))
    weights = n.input("weights", given["weights"], rows.shape) if "weights" in given else None
    return n.finish(*gather(n.plan, features, rows, weights))


RECORD = NodeRecord(
    schema.GATHER_ROWS, floats=("features", "weights"), infer=infer, step=GatherRowsStep, lower=lower, native=native
)
