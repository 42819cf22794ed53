"""Our sparse nodes in standard ONNX, for any number of points. Exact, but slow.

Standard ONNX has no look-up, so `Unique` serves: over the sites' keys followed by the keys asked for, the first
index of a key is its row, if that is a site's. A table holds -1 for a missing row, which makes `Gather` take
the row of zeros that is appended to the features.

Keys are only added, multiplied and sorted. `guards` says why.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from oddconv.base.window import Window
from oddconv.models import geometry
from oddconv.models.lowering import common, guards
from oddconv.models.lowering.common import INT32, INT64, lengths, reshape
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.assertions import require_all
from oddconv.models.onnx_tools.builder import Builder

Columns = list[ir.Value]  # the batch, then each axis


def _columns(b: Builder, coords: ir.Value, rank: int) -> Columns:
    wide = guards.coordinates(b, coords)
    return [b.Gather(wide, axis, axis=1) for axis in range(1 + rank)]


def _columns_on_grid(b: Builder, coords: ir.Value, extent: ir.Value, rank: int, lenient: int) -> Columns:
    """A site outside stops the run, as it does in a loaded model. If `lenient`, one may lie past the far end."""
    wide = guards.coordinates(b, coords)
    inside = b.GreaterOrEqual(wide, 0)
    if not lenient:
        ends = b.Cast(extent, to=INT64)
        inside = b.And(inside, b.Or(b.Less(wide, ends), b.Less(ends, 0)))  # a batch size of -1 is no limit
    wide = require_all(b, wide, inside, "sites must lie inside the grid")
    return [b.Gather(wide, axis, axis=1) for axis in range(1 + rank)]


def _end(b: Builder, column: ir.Value, least: Any) -> ir.Value:
    """The largest entry plus one, and at least `least`."""
    return b.ReduceMax(b.Concat(b.Add(column, 1), least, axis=0), keepdims=1)


def _keys(b: Builder, columns: Columns, grid: list[ir.Value], *conditions: ir.Value) -> ir.Value:
    """The number of each cell, or -1 outside the grid, so that no neighbour wraps into the next line."""
    inside = [common.within(b, column, 0, size) for column, size in zip(columns[1:], grid, strict=True)]
    return common.number_or_missing(b, common.row_major(b, columns, grid), [*inside, *conditions])


def _linked(b: Builder, columns: Columns, w: Window, upwards: bool) -> tuple[Columns, list[ir.Value]]:
    """The cell [taps, n] that each tap links each site to, on the finer grid or else on the coarser.

    A link to the coarser grid exists only where the conditions that come with it hold.
    """
    moved, exact = [columns[0]], []
    for column, taps, stride in zip(columns[1:], w.displacements().T[:, :, None], w.stride, strict=True):
        if upwards:
            moved.append(b.Add(b.Mul(column, stride), taps))
        else:
            moved.append(b.Div(distance := b.Sub(column, taps), stride))
            exact.append(b.Equal(b.Mod(distance, stride), 0))
    return moved, exact


def _out_grid(b: Builder, grid: list[ir.Value], w: Window, attrs: dict[str, Any]) -> list[ir.Value]:
    axes = zip(grid, w.pad_begin, w.pad_end, w.span, w.stride, geometry.output_padding(attrs, w.rank), strict=True)
    if attrs["kind"] == "strided":
        return [b.Div(b.Add(n, begin + end - span + s), s) for n, begin, end, span, s, _ in axes]
    return [b.Add(b.Mul(n, s), span + extra - begin - end - s) for n, begin, end, span, s, extra in axes]


def _distinct_sites(b: Builder, columns: Columns, keys: ir.Value) -> Columns:
    """The cells of `columns` that have valid keys, once each and sorted. A -1 is added so that there is one to drop."""
    _, first = b.node("Unique", [b.Concat(b.Reshape(keys, [-1]), [-1], axis=0)], outputs=2)
    places = b.Slice(first, [1], [2**62])
    return [b.Gather(b.Reshape(b.Expand(column, b.Shape(keys)), [-1]), places) for column in columns]


def _rows(b: Builder, sites: ir.Value, asked: ir.Value, distinct: bool = False) -> ir.Value:
    """The first row of each key that is asked for, or -1. If the sites must be `distinct`, a repeat stops the run."""
    count = b.Shape(sites)
    _, first, which = b.node("Unique", [b.Concat(sites, b.Reshape(asked, [-1]), [-1], axis=0)], outputs=3)
    if distinct:
        own = b.Equal(b.Gather(first, b.Slice(which, [0], count)), common.arange(b, count))
        count = require_all(b, count, own, "a site must not be given twice")
    rows = b.Gather(first, b.Slice(which, count, [-1]))
    return b.Reshape(b.Where(b.Less(rows, count), rows, -1), b.Shape(asked), allowzero=1)


def rulebook(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    kind, w = attrs["kind"], geometry.window(attrs, attrs["kernel_shape"])
    reads_finer, w = kind in ("submanifold", "strided"), w.centred() if kind == "submanifold" else w
    sites = _columns_on_grid(b, given["coords"], given["extent"], w.rank, attrs["lenient"])
    if kind in ("submanifold", "inverse"):
        coords, extent = given.get("targets", given["coords"]), given.get("target_extent", given["extent"])
        outputs = _columns_on_grid(b, coords, extent, w.rank, attrs["lenient"]) if kind == "inverse" else sites
    else:
        batch, *grid = common.entries(b, b.Cast(given["extent"], to=INT64), 1 + w.rank)
        out_grid = _out_grid(b, grid, w, attrs)
        reached, exact = _linked(b, sites, w, not reads_finer)
        box = guards.numbered(b, [_end(b, sites[0], [1]), *out_grid])
        outputs = _distinct_sites(b, reached, _keys(b, reached, box[1:], *exact))
        coords = b.CastLike(b.Concat(*(b.Unsqueeze(column, [1]) for column in outputs), axis=1), given["coords"])
        extent = common.vector(b, [batch, *out_grid])
    _, *bounds = guards.numbered(b, [_end(b, column, [1]) for column in sites])  # sites may pass the extent
    read, exact = _linked(b, outputs, w, reads_finer)
    table = _rows(b, common.row_major(b, sites, bounds), _keys(b, read, bounds, *exact), not attrs["lenient"])
    if kind == "submanifold" and attrs["lenient"]:
        table = b.Where(~w.displacements().any(1, keepdims=True), common.arange(b, b.Shape(sites[0])), table)
    return b.Cast(table, to=INT32), coords, extent


def _box(b: Builder, columns: Columns, below: Sequence[int], above: Sequence[int]) -> tuple[Columns, list[ir.Value]]:
    """The first corner and the sizes of the box round some sites, with these margins."""
    rows = b.Max(b.Shape(columns[0]), [1])
    filled = [b.Slice(b.Concat(column, [0], axis=0), [0], rows) for column in columns]  # the origin, if there is none
    lows = [b.Add(b.ReduceMin(column), n) for column, n in zip(filled, below, strict=True)]
    ends = [b.Add(b.ReduceMax(column), n + 1) for column, n in zip(filled, above, strict=True)]
    return lows, guards.numbered(b, [b.Sub(end, low) for low, end in zip(lows, ends, strict=True)])


def neighbours(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    rank = attrs["rank"]
    sites, targets = (_columns(b, given.get(name, given["coords"]), rank) for name in ("coords", "targets"))
    offsets = np.pad(np.reshape(attrs["offsets"], (-1, rank)), ((0, 0), (1, 0))).T[:, :, None]
    lows, sizes = _box(b, sites, [0] * (1 + rank), [0] * (1 + rank))
    moved = [b.Add(b.Sub(column, low), taps) for column, low, taps in zip(targets, lows, offsets, strict=True)]
    known = common.row_major(b, [b.Sub(column, low) for column, low in zip(sites, lows, strict=True)], sizes[1:])
    asked = _keys(b, moved, sizes[1:], common.within(b, moved[0], 0, sizes[0]))
    return [b.Cast(_rows(b, known, asked), to=INT32)]


def cells(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    rank = len(attrs["cell"])
    offsets = np.pad(np.reshape(attrs["offsets"] or [0] * rank, (-1, rank)), ((0, 0), (1, 0)))
    sites, sides = _columns(b, given["coords"], rank), (1, *attrs["cell"])
    lows, sizes = _box(b, sites, (offsets.min(0) - sides + 1).tolist(), offsets.max(0).tolist())
    moved, aligned = [], []
    for column, low, taps, side in zip(sites, lows, offsets.T[:, :, None], sides, strict=True):
        excess = b.Mod(position := b.Add(column, taps), side)
        moved.append(b.Sub(b.Sub(position, excess), low))
        aligned += [b.Equal(excess, 0)] * bool(attrs["offsets"])
    found = _distinct_sites(b, moved, _keys(b, moved, sizes[1:], *aligned))
    columns = [b.Unsqueeze(b.Add(column, low), [1]) for column, low in zip(found, lows, strict=True)]
    return [b.CastLike(b.Concat(*columns, axis=1), given["coords"])]


def convolution(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    wide, groups = common.widened(b, given, "features", "weight", "bias", "residual"), attrs["group"]
    (taps, per_group, out_channels), count = lengths(b, wide["weight"], 3), lengths(b, given["table"], 2)[1]
    rows, depth = common.take_rows(b, wide["features"], b.Transpose(given["table"])), b.Mul(taps, per_group)
    if groups == 1:
        y = b.MatMul(reshape(b, rows, count, depth), reshape(b, wide["weight"], depth, out_channels))
    else:
        rows = b.Transpose(reshape(b, rows, count, taps, groups, per_group), perm=[2, 0, 1, 3])
        filters = b.Transpose(reshape(b, wide["weight"], depth, groups, b.Div(out_channels, groups)), perm=[1, 0, 2])
        y = b.MatMul(reshape(b, rows, groups, count, depth), filters)
        y = reshape(b, b.Transpose(y, perm=[1, 0, 2]), count, out_channels)
    return [common.finish(b, b.Add(y, wide["bias"]) if "bias" in wide else y, wide, attrs, given["features"])]


def pool(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    wide, table = common.widened(b, given, "features"), b.Transpose(given["table"])
    features = wide["features"]
    present = b.CastLike(b.GreaterOrEqual(table, np.int32(0)), features)
    count = b.ReduceSum(present, [1])
    if attrs["mode"] != "max":
        y = b.ReduceSum(common.take_rows(b, features, table), [1], keepdims=0)
        y = b.Div(y, b.Max(count, b.like(1, features))) if attrs["mode"] == "average" else y
    else:
        best = b.ReduceMax(common.take_rows(b, features, table, b.like(-np.inf, features)), [1], keepdims=0)
        y = b.Where(b.Greater(count, b.like(0, features)), best, b.like(0, features))
    return [common.finish(b, y, wide, attrs, given["features"])]


def _merged(b: Builder, keys: ir.Value, given: dict[str, ir.Value]) -> Sequence[ir.Value]:
    """Sum the rows whose `keys` [n, columns] are equal, in the keys' order. A spare row of -1 keeps them non-empty."""
    wide = common.widened(b, given, "features")
    features = wide["features"]
    _, first, which = b.node("Unique", [b.Pad(keys, [0, 0, 1, 0], -1)], {"axis": 0}, outputs=3)
    first, which = b.Slice(first, [1], [2**62]), b.Sub(b.Slice(which, [0], [-1]), 1)
    zeros = b.Expand(b.like(0, features), common.vector(b, [b.Shape(first), lengths(b, features, 2)[1]]))
    y = b.ScatterElements(zeros, b.Expand(b.Unsqueeze(which, [1]), b.Shape(features)), features, reduction="add")
    return b.Gather(given["coords"], first), common.finish(b, y, wide, {}, given["features"])


def coalesce(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    return _merged(b, guards.coordinates(b, given["coords"]), given)


def add(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    """Identical sites are sorted by their row numbers first, which keeps them in order without an `If`."""
    both = [guards.coordinates(b, given[name]) for name in ("coords", "other_coords")]
    counts = [lengths(b, coords, 1)[0] for coords in both]
    equal = b.Equal(*(b.Slice(coords, [0], b.Min(*counts), [0]) for coords in both))
    checks = b.Concat(b.Reshape(equal, [-1]), b.Equal(*counts), axis=0)
    numbers = b.Mul(b.Concat(*(common.arange(b, n) for n in counts), axis=0), b.ReduceMin(b.Cast(checks, to=INT64)))
    coords = b.Concat(*both, axis=0)
    features = b.Concat(given["features"], b.CastLike(given["other_features"], given["features"]), axis=0)
    features.type = given["features"].type
    joined = {"coords": b.CastLike(coords, given["coords"]), "features": features}
    return _merged(b, b.Concat(b.Unsqueeze(numbers, [1]), coords, axis=1), joined)


def to_dense(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    """Each cell finds its last row, and takes it. A spare cell at the end receives the rows outside the grid."""
    width = graphs.size(given["extent"], 0) or graphs.size(given["coords"], 1)
    if not width:
        raise ValueError("the number of spatial axes must be fixed, by the shape of its coords or its extent")
    wide = b.Cast(given["coords"], to=INT64)
    columns = [b.Gather(wide, axis, axis=1) for axis in range(width)]
    batch, *grid = common.entries(b, b.Cast(given["extent"], to=INT64), width)
    batch = b.Where(b.Less(batch, 0), _end(b, columns[0], [1]), batch)
    empty = b.Expand(-1, b.Add(common.product(b, [batch, *grid]), 1))
    ends = [batch] if attrs["lenient"] else [batch, *grid]
    inside = [b.GreaterOrEqual(column, 0) for column in columns]
    inside += [b.Less(column, end) for column, end in zip(columns, ends, strict=False)]
    message = "a dense tensor's sites must lie inside the grid"
    cells = require_all(b, _keys(b, columns, grid), common.every(b, inside), message)
    rows = b.ScatterElements(empty, cells, common.arange(b, b.Shape(columns[0])), reduction="max")
    y = common.take_rows(b, given["features"], reshape(b, b.Slice(rows, [0], [-1]), batch, *grid))
    return [y if attrs["channels_last"] else b.Transpose(y, perm=[0, width, *range(1, width)])]
