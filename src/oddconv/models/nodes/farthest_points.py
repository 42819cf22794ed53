"""The `FarthestPoints` node: farthest-point sampling.

points [n, 3], picks [1] or [samples], counts [samples] -> rows [sum of picks]. `picks` is an input, so that a graph can
take a share of however many points it is given.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.base.sizes import Variable, choose, equal
from oddconv.dispatch.caller import Caller
from oddconv.kernels.cpu.rulebook.keys import write_integers
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import clouds, common
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.assertions import require, require_all
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.onnx_tools.loops import Turn, loop
from oddconv.models.schema import Attributes
from oddconv.ops.points import FARTHEST, FarthestProblem


def infer(given: Given, attrs: Attributes) -> Inferred:
    clouds.check_axes(given, "points", "n", 3)
    clouds.check_integers(given, "picks", "1 or samples")
    clouds.check_integers(given, "counts", "samples")
    picks = graphs.constant(given["picks"])
    samples = graphs.size(given["counts"], 0) if "counts" in given else 1
    if picks is None:
        return [(ir.DataType.INT64, (None,))]
    counts = (len(picks) if samples is None else samples,)
    (total,) = FarthestProblem.of((0, 3), counts, picks=tuple(picks.tolist()), dtype="float32").out_shape
    return [(ir.DataType.INT64, (None if samples is None or total >= 2**63 else total,))]


class FarthestPointsStep(clouds.PointStep[Attributes]):
    _call = Caller(FARTHEST)

    def run(self, *arrays: Array) -> Sequence[Array]:
        picks = arrays[1]
        if picks.ndim != 1:
            raise ValueError(f"picks must have shape [1 or samples], got {list(picks.shape)}")
        return (self._call(self.operands(arrays, "points", "counts"), {"picks": tuple(picks.tolist())}),)


def lower(b: Builder, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    """A loop over the samples, with a loop over each one's picks inside it."""
    dtype = clouds.computing_dtype(given["points"])
    cloud = clouds.lowered_cloud(b, given, "points", "counts")
    picks = b.Cast(given["picks"], to=common.INT64)
    listed = b.Size(picks)
    samples = b.Sub(b.Size(cloud.starts), 1)
    fits = b.Or(b.Equal(listed, 1), b.Equal(listed, samples))
    samples = require(b, samples, fits, "picks must be one number, or one for each sample")
    samples = require_all(b, samples, b.GreaterOrEqual(picks, 0), "picks must be at least 0")

    def one_sample(b: Builder, number: ir.Value, state: Sequence[ir.Value]) -> Turn:
        first_row, columns = cloud.sample(b, b.Unsqueeze(number, [0]))
        rows = _lowered_picks(b, columns, first_row, b.Gather(picks, b.Mod(number, listed)), dtype)
        return Turn([b.Concat(state[0], rows, axis=0)])

    return loop(b, one_sample, [ir.DataType.INT64], initial=[b.const(np.empty(0, np.int64))], count=samples)


def _lowered_picks(
    b: Builder, columns: list[ir.Value], first_row: ir.Value, picks: ir.Value, dtype: ir.DataType
) -> ir.Value:
    """One sample's rows. A point's gap is its squared distance to the nearest pick.

    A point that is not finite has no gap, and is moved to the origin, so that no NaN arises. One more of those keeps
    `ArgMax` from an empty tensor.
    """
    zero, infinity = clouds.zero_and_infinity(dtype)
    columns = [b.Concat(column, infinity[None], axis=0) for column in columns]
    is_finite = common.every(b, [b.Less(b.Abs(column), infinity) for column in columns])
    columns = [b.Where(is_finite, column, zero) for column in columns]

    def one_pick(b: Builder, number: ir.Value, state: Sequence[ir.Value]) -> Turn:
        (gaps,) = state
        best = b.ArgMax(gaps)  # the first of them
        row = common.number_or_missing(b, b.Add(best, first_row), [b.Greater(b.Gather(gaps, best), zero)])
        distances = clouds.squared_distances(b, columns, [b.Gather(column, best) for column in columns])
        return Turn([b.Min(gaps, distances)], stacked=[row])

    gaps = b.Where(is_finite, infinity, zero)
    _, rows = loop(b, one_pick, [dtype, ir.DataType.INT64], initial=[gaps], count=picks)
    return b.Reshape(rows, b.Unsqueeze(picks, [0]), allowzero=1)


def _each_picks(plan: Plan, picks: View, samples: int) -> tuple[View, int]:
    """Record each sample's picks [samples], and their sum."""
    listed = picks.shape[0]
    is_shared = equal(listed, 1)
    message = "picks must be one number, or one for each of the {} samples, got {} numbers"
    plan.require(is_shared | equal(listed, samples), message, samples, listed)
    with plan.repeat(listed) as place:
        count = plan.read(picks, place)
        plan.require(count >= 0, "picks must be at least 0, got {}", count)
    each = plan.temporary((samples,), "int64")
    total = Variable("total")
    with plan.repeat(samples) as sample:
        count = plan.read(picks, choose(is_shared, 0, sample))
        write_integers(plan, each.start + sample * each.itemsize, [count])
        plan.let(total, total + count)
    return each, total


def native(n: NativeNode, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    from oddconv.kernels.cpu.farthest import farthest

    points, counts = clouds.native_cloud(n, given, "points", "counts")
    picks, total = _each_picks(n.plan, clouds.native_integers(n, given, "picks"), counts.shape[0])
    return n.finish(farthest(n.plan, points, counts, picks, total))


RECORD = NodeRecord(
    schema.FARTHEST_POINTS, floats=("points",), infer=infer, step=FarthestPointsStep, lower=lower, native=native
)
