"""Looking up sparse sites in standard ONNX, for any number of points. Exact, but slow.

A site's key is the flat index of its cell. Standard ONNX has no hash table, so `Unique` is run over the sites' keys
followed by the queried keys. If a queried key first occurs among the sites', that position is its row. A table holds -1
for a missing row, which makes `Gather` take the row of zeros that is appended to the features.

Keys are only added, multiplied and sorted. `guards` says why.
"""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.models.nodes.record import Given
from oddconv.models.nodes.shared import common, guards
from oddconv.models.nodes.shared.common import lengths
from oddconv.models.onnx_tools.assertions import require_all
from oddconv.models.onnx_tools.builder import Builder

Columns = list[ir.Value]  # the batch, then each axis


def columns_of(b: Builder, coords: ir.Value, rank: int) -> Columns:
    """Split coords [n, 1 + rank] into int64 columns [n]."""
    wide = guards.coordinates(b, coords)
    return [b.Gather(wide, axis, axis=1) for axis in range(1 + rank)]


def end_of(b: Builder, column: ir.Value, least: Sequence[int]) -> ir.Value:
    """The largest entry plus one, and at least `least`."""
    return b.ReduceMax(b.Concat(b.Add(column, 1), least, axis=0), keepdims=1)


def keys_of(b: Builder, columns: Columns, grid: list[ir.Value], *conditions: ir.Value) -> ir.Value:
    """The flat index of each cell, or -1 if it is outside `grid` or fails one of the `conditions`."""
    inside = [common.within(b, column, 0, size) for column, size in zip(columns[1:], grid, strict=True)]
    return common.number_or_missing(b, common.row_major(b, columns, grid), [*inside, *conditions])


def distinct_sites(b: Builder, columns: Columns, keys: ir.Value) -> Columns:
    """The cells whose keys are not -1, deduplicated and sorted. A -1 is appended, so there is always one to drop."""
    _, first = b.node("Unique", [b.Concat(b.Reshape(keys, [-1]), [-1], axis=0)], outputs=2)
    places = b.Slice(first, [1], [2**62])
    return [b.Gather(b.Reshape(b.Expand(column, b.Shape(keys)), [-1]), places) for column in columns]


def find_rows(b: Builder, sites: ir.Value, asked: ir.Value, distinct: bool = False) -> ir.Value:
    """For each key in `asked`, its first position in `sites`, or -1. With `distinct`, a duplicate site is an error."""
    count = b.Shape(sites)
    _, first, which = b.node("Unique", [b.Concat(sites, b.Reshape(asked, [-1]), [-1], axis=0)], outputs=3)
    if distinct:
        own = b.Equal(b.Gather(first, b.Slice(which, [0], count)), common.arange(b, count))
        count = require_all(b, count, own, "a site must not be given twice")
    rows = b.Gather(first, b.Slice(which, count, [-1]))
    return b.Reshape(b.Where(b.Less(rows, count), rows, -1), b.Shape(asked), allowzero=1)


def bounding_box(
    b: Builder, columns: Columns, below: Sequence[int], above: Sequence[int]
) -> tuple[Columns, list[ir.Value]]:
    """The lowest corner and the sizes of the sites' bounding box. `below` and `above` are added to its two ends."""
    rows = b.Max(b.Shape(columns[0]), [1])
    filled = [b.Slice(b.Concat(column, [0], axis=0), [0], rows) for column in columns]  # the origin, if there is none
    lows = [b.Add(b.ReduceMin(column), n) for column, n in zip(filled, below, strict=True)]
    ends = [b.Add(b.ReduceMax(column), n + 1) for column, n in zip(filled, above, strict=True)]
    return lows, guards.numbered(b, [b.Sub(end, low) for low, end in zip(lows, ends, strict=True)])


def sum_equal_rows(b: Builder, keys: ir.Value, given: Given) -> Sequence[ir.Value]:
    """Sum the rows whose `keys` [n, columns] are equal, in the keys' order. A spare row of -1 keeps them non-empty."""
    wide = common.widened(b, given, "features")
    features = wide["features"]
    _, first, which = b.node("Unique", [b.Pad(keys, [0, 0, 1, 0], -1)], {"axis": 0}, outputs=3)
    first = b.Slice(first, [1], [2**62])
    which = b.Sub(b.Slice(which, [0], [-1]), 1)
    zeros = b.Expand(b.like(0, features), common.vector(b, [b.Shape(first), lengths(b, features, 2)[1]]))
    y = b.ScatterElements(zeros, b.Expand(b.Unsqueeze(which, [1]), b.Shape(features)), features, reduction="add")
    return b.Gather(given["coords"], first), common.finish(b, y, wide, given["features"])
