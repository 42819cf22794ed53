"""The `NearestPoints` node: each query's k nearest points of its own sample.

points [n, 3], queries [m, 3], counts and query_counts [samples] -> rows [m, k], and their squared distances.
"""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.dispatch.caller import Caller
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import clouds, common, searches
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import SearchAttributes
from oddconv.ops.points import NEAREST


def infer(given: Given, attrs: SearchAttributes) -> Inferred:
    shape = searches.result_shape(given, attrs)
    return [(ir.DataType.INT64, shape), (given["points"].dtype, shape)]


class NearestPointsStep(clouds.PointStep[SearchAttributes]):
    _call = Caller[tuple[Array, Array]](NEAREST)

    def run(self, *arrays: Array) -> Sequence[Array]:
        rows, distances = self._call(self.operands(arrays, *searches.OPERANDS), {"k": self.attrs.k})
        return rows, common.rounded(distances, arrays[0].dtype)


def lower(b: Builder, given: Given, attrs: SearchAttributes) -> Sequence[ir.Value]:
    _, infinity = clouds.zero_and_infinity(clouds.computing_dtype(given["points"]))

    def keys(b: Builder, distances: ir.Value) -> ir.Value:
        return b.Where(b.Less(distances, infinity), distances, infinity)  # `TopK` has no rule for NaN

    rows, distances = searches.lowered(b, given, attrs.k, keys)
    return [rows, common.finish(b, distances, {}, given["points"])]


def native(n: NativeNode, given: Given, attrs: SearchAttributes) -> Sequence[ir.Value]:
    from oddconv.kernels.cpu.nearest import nearest

    return n.finish(*nearest(n.plan, searches.native_clouds(n, given), attrs.k))


RECORD = NodeRecord(
    schema.NEAREST_POINTS,
    check=searches.check,
    floats=("points", "queries"),
    infer=infer,
    step=NearestPointsStep,
    lower=lower,
    native=native,
)
