"""The `PointsWithin` node: PointNet++'s ball query, the first k points of its own sample that are near each query.

points [n, 3], queries [m, 3], counts and query_counts [samples] -> rows [m, k].
"""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.dispatch.caller import Caller
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import clouds, searches
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import SearchAttributes
from oddconv.ops.points import WITHIN, SearchProblem


def _radius(given: Given, name: str) -> float:
    """It is an input, since an attribute would round it to float32."""
    if name not in given:
        return 0.0
    known = graphs.constant(given[name])
    if known is None or known.size != 1:
        raise ValueError(f"{name} must be a constant of one element")
    return float(known.item())


def _limits(given: Given, attrs: SearchAttributes) -> Array:
    """The squares of `hollow` and `radius`, in the dtype of the distances."""
    dtype = clouds.computing_dtype(given["points"]).numpy().name
    radius, hollow = _radius(given, "radius"), _radius(given, "hollow")
    return SearchProblem.of((0, 3), (0, 3), None, None, k=attrs.k, dtype=dtype, radius=radius, hollow=hollow).limits


def infer(given: Given, attrs: SearchAttributes) -> Inferred:
    _limits(given, attrs)
    return [(ir.DataType.INT64, searches.result_shape(given, attrs))]


class PointsWithinStep(clouds.PointStep[SearchAttributes]):
    _call = Caller(WITHIN)

    def __init__(self, node: ir.Node, attrs: SearchAttributes) -> None:
        super().__init__(node, attrs)
        given = graphs.operands(node)
        self._attributes = {"radius": _radius(given, "radius"), "k": attrs.k, "hollow": _radius(given, "hollow")}

    def run(self, *arrays: Array) -> Sequence[Array]:
        return (self._call(self.operands(arrays, *searches.OPERANDS), self._attributes),)


def lower(b: Builder, given: Given, attrs: SearchAttributes) -> Sequence[ir.Value]:
    zero, infinity = clouds.zero_and_infinity(clouds.computing_dtype(given["points"]))
    low, high = _limits(given, attrs)

    def keys(b: Builder, distances: ir.Value) -> ir.Value:
        """All neighbours have the same key, so they come by row."""
        inside = b.Less(distances, high)
        if low > 0:
            inside = b.And(inside, b.Or(b.GreaterOrEqual(distances, low), b.LessOrEqual(distances, zero)))
        return b.Where(inside, zero, infinity)

    return searches.lowered(b, given, attrs.k, keys)[:1]


def native(n: NativeNode, given: Given, attrs: SearchAttributes) -> Sequence[ir.Value]:
    from oddconv.kernels.cpu.within import within

    limits = n.plan.constant(_limits(given, attrs))
    return n.finish(within(n.plan, searches.native_clouds(n, given), attrs.k, limits))


RECORD = NodeRecord(
    schema.POINTS_WITHIN,
    check=searches.check,
    floats=("points", "queries", "radius", "hollow"),
    infer=infer,
    step=PointsWithinStep,
    lower=lower,
    native=native,
)
