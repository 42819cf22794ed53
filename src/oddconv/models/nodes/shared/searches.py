"""What `NearestPoints` and `PointsWithin` share.

In standard ONNX, each pass of a `Loop` measures a block of one sample's queries against that sample's points. So there
is never a table of all pairs. `TopK` then picks each query's least keys, and among equals takes the lower row.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import onnx_ir as ir

from oddconv.models.nodes.record import Given
from oddconv.models.nodes.shared import clouds, common
from oddconv.models.nodes.shared.clouds import Cloud
from oddconv.models.nodes.shared.common import INT64
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.suppression import true_places
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.assertions import require
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.onnx_tools.graphs import Dims
from oddconv.models.onnx_tools.loops import Turn, loop
from oddconv.models.schema import SearchAttributes

if TYPE_CHECKING:
    from oddconv.kernels.cpu.point_tree.searching import Clouds

OPERANDS = ("points", "queries", "counts", "query_counts")
_PAIRS = 1 << 16  # in one pass, unless a single query has more
_SAME_SAMPLES = "counts and query_counts must both have a number for each sample"

# Takes squared distances. Gives the keys by which neighbours are listed, with infinity for a point that is none.
Keys: TypeAlias = Callable[[Builder, ir.Value], ir.Value]


def check(given: Given, attrs: SearchAttributes) -> None:
    if attrs.k < 1:
        raise ValueError(f"k must be at least 1, got {attrs.k}")
    if ("counts" in given) != ("query_counts" in given):
        raise ValueError(f"{_SAME_SAMPLES}, or both be left out")


def result_shape(given: Given, attrs: SearchAttributes) -> Dims:
    """Also checks what the graph says of the inputs."""
    clouds.check_axes(given, "points", "n", 3)
    clouds.check_axes(given, "queries", "m", 3)
    clouds.check_one_dtype(given, "points", "queries")
    clouds.check_integers(given, "counts", "samples")
    samples = graphs.size(given.get("counts"), 0)
    clouds.check_integers(given, "query_counts", "samples" if samples is None else samples)
    return axis_of(given["queries"], 0), attrs.k


class _Blocks(NamedTuple):
    """The queries, in blocks of one height. Each sample starts a new block."""

    height: ir.Value  # [1]
    starts: ir.Value  # [samples + 1]: each sample's first block


def _blocks(b: Builder, points: Cloud, queries: Cloud, k: int) -> _Blocks:
    """No block is higher than the mean sample, so filling up each sample's last one at most doubles the queries."""
    width = b.Add(b.ReduceMax(points.counts), k)
    mean = b.Div(b.Shape(queries.columns[0]), b.Max(b.Sub(b.Shape(queries.counts), 1), 1))
    height = b.Max(b.Min(b.Div(_PAIRS, width), mean), 1)
    each = b.Div(b.Add(queries.counts, b.Sub(height, 1)), height)
    return _Blocks(height, b.CumSum(b.Concat([0], each, axis=0), 0))


def _with_spare_sample(b: Builder, cloud: Cloud, rows: int) -> Cloud:
    """With a last sample of so many points at the origin."""
    return Cloud(
        [b.Pad(column, [0, rows]) for column in cloud.columns],
        b.Concat(cloud.counts, [rows], axis=0),
        b.Concat(cloud.starts, b.Add(b.Gather(cloud.starts, [-1]), rows), axis=0),
    )


def lowered(b: Builder, given: Given, k: int, keys_of: Keys) -> tuple[ir.Value, ir.Value]:
    """The rows with each query's k least keys, and those keys: [m, k] each.

    A spare sample has one query and no points, so that the loop always has a pass, and its results a shape.
    """
    dtype = clouds.computing_dtype(given["points"])
    _, infinity = clouds.zero_and_infinity(dtype)
    points = _with_spare_sample(b, clouds.lowered_cloud(b, given, "points", "counts"), 0)
    queries = _with_spare_sample(b, clouds.lowered_cloud(b, given, "queries", "query_counts"), 1)
    height, block_starts = _blocks(b, points, queries, k)
    same_samples = b.Equal(b.Shape(points.counts), b.Shape(queries.counts))
    passes = require(b, b.Gather(block_starts, -1), same_samples, _SAME_SAMPLES)
    places = common.arange(b, height)

    def one_block(b: Builder, number: ir.Value, state: Sequence[ir.Value]) -> Turn:
        sample = b.Sub(b.ReduceSum(b.Cast(b.LessOrEqual(block_starts, number), to=INT64)), 1)
        first_row, columns = points.sample(b, sample)
        asked = b.Add(places, b.Mul(b.Sub(number, b.Gather(block_starts, sample)), height))
        is_real = b.Less(asked, b.Gather(queries.counts, sample))
        asked = b.Unsqueeze(common.number_or_missing(b, b.Add(asked, b.Gather(queries.starts, sample)), [is_real]), [1])
        centres = [b.Gather(column, asked) for column in queries.columns]
        columns = [b.Concat(column, b.Expand(infinity, [k]), axis=0) for column in columns]  # for the spare places
        keys = keys_of(b, clouds.squared_distances(b, columns, centres))
        least, rows = b.node("TopK", [keys, [k]], {"largest": 0}, outputs=2)
        rows = common.number_or_missing(b, b.Add(rows, first_row), [b.Less(least, infinity)])
        return Turn(stacked=[is_real, rows, least])

    is_real, *results = loop(b, one_block, [ir.DataType.BOOL, ir.DataType.INT64, dtype], count=passes)
    wanted = b.Slice(true_places(b, is_real), [0], [-1])
    rows, keys = (b.Gather(b.Reshape(each, [-1, k]), wanted) for each in results)
    return rows, keys


def native_clouds(n: NativeNode, given: Given) -> "Clouds":
    from oddconv.kernels.cpu.point_tree.searching import Clouds

    points, counts = clouds.native_cloud(n, given, "points", "counts")
    return Clouds(points, counts, *clouds.native_cloud(n, given, "queries", "query_counts", counts.shape[0]))
