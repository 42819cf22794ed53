"""Rulebooks by merging: sort the sites' keys once, then walk them with one cursor for each line of taps.

A layer links a finer grid to a coarser one (the same, if submanifold): fine + padding = coarse * stride +
tap * dilation. Both sets of sites get keys on the padded fine grid, where a tap is a constant difference of
keys and cannot wrap into the next line. A task owns a run of outputs for one line of taps along the last axis.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.dispatch.kernel import Kernel
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.buffers import aligned
from oddconv.kernels.cpu.compiler import inline
from oddconv.kernels.cpu.machine import host
from oddconv.kernels.cpu.native import Int32s, Int64s, Variant, address, int32s_at
from oddconv.kernels.cpu.site_keys import SENTINELS, Keys, reached_sites, sorted_keys
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import plain
from oddconv.kernels.cpu.vector import count_below, splat_int, store_part
from oddconv.ops.checks import Array, Shape
from oddconv.ops.memory import check_fits
from oddconv.ops.rulebook import Rulebook, RulebookProblem, check_sites

_CHUNK = 16384  # queries in a task, if they are in order
_BATCH = 1024  # queries that are searched before their results are stored


class _Job(NamedTuple):
    sources: Int64s
    source_rows: Int32s  # null if the sources are in order; likewise the queries
    source_count: int
    queries: Int64s
    query_rows: Int32s
    query_count: int
    differences: Int64s  # [taps], rising
    line: int  # taps in a row whose differences are consecutive
    table: Int32s  # at the row of the first difference
    tap_step: int
    chunk: int


@inline
def _first_not_below(sources: Int64s, count: int, key: int) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if sources[middle] < key else (low, middle)
    return low


@inline
def _advance(sources: Int64s, cursor: int, key: int) -> int:
    """To the first source that is not below `key`. Counting has no branch to mispredict, as stepping has."""
    passed = SENTINELS
    while passed == SENTINELS:
        passed = count_below(sources + cursor, key)
        cursor += passed
    return cursor


@inline
def _near(job: _Job, difference: int, first: int, count: int, queries: Int32s, places: Int32s) -> int:
    """List the queries that have a source on this line, with its place. Two cursors hide each other's latency."""
    sources, half, listed = job.sources, count // 2, 0
    low = _first_not_below(sources, job.source_count, job.queries[first] + difference)
    high = _first_not_below(sources, job.source_count, job.queries[first + half] + difference)
    for i in range(first, first + count - half):
        key = job.queries[i] + difference
        low = _advance(sources, low, key)
        queries[listed], places[listed] = i, low
        listed += sources[low] < key + job.line
        key = job.queries[i + half] + difference
        high = _advance(sources, high, key)
        queries[listed], places[listed] = i + half, high
        listed += sources[high] < key + job.line
    return listed


def _merge(v: Variant, job: _Job, index: int, scratch: int) -> None:
    line, chunk = divmod(index, -(-job.query_count // job.chunk))
    difference, table = job.differences[line * job.line], job.table + line * job.line * job.tap_step
    begin, end = chunk * job.chunk, min((chunk + 1) * job.chunk, job.query_count)
    for tap in range(job.line):
        for i in range(begin, end, v.lanes):
            store_part(v, table + (tap * job.tap_step + i), splat_int(v, -1), end - i)
    queries = int32s_at(scratch)
    places = queries + (_BATCH + 2)
    for first in range(begin, end, _BATCH):
        for n in range(_near(job, difference, first, min(_BATCH, end - first), queries, places)):
            i, place = queries[n], places[n]
            cell, key = table + (job.query_rows[i] if address(job.query_rows) else i), job.queries[i] + difference
            for tap in range(job.line):
                found = job.sources[place] == key + tap
                cell[tap * job.tap_step] = (job.source_rows[place] if address(job.source_rows) else place) | found - 1
                place += found


class _Grid:
    """The numbering of the padded fine grid, wide enough for both sets of sites."""

    def __init__(self, p: RulebookProblem, fine: Shape, coarse: Shape) -> None:
        w = self.window = p.window
        axes = zip(fine, w.pad_begin, coarse, w.stride, w.span, strict=True)
        extents = [max(n + pad, (m - 1) * stride + span) for n, pad, m, stride, span in axes]
        self.steps = tuple(math.prod(extents[axis:]) for axis in range(w.rank + 1))
        self.origin = sum(pad * step for pad, step in zip(w.pad_begin, self.steps[1:], strict=True))
        self.batch, self.fine, self.coarse = p.batch, fine, coarse

    def fine_keys(self, coords: Array) -> Keys | None:
        return sorted_keys(coords, (self.batch, *self.fine), self.steps, self.origin)

    def coarse_keys(self, coords: Array) -> Keys | None:
        steps = tuple(step * stride for step, stride in zip(self.steps, (1, *self.window.stride), strict=True))
        return sorted_keys(coords, (self.batch, *self.coarse), steps, 0)


def _table(p: RulebookProblem, grid: _Grid, sources: Keys, queries: Keys) -> Array:
    w, count = p.window, len(queries.keys) - SENTINELS
    check_fits("the rulebook", (w.taps, count), 4)
    table = aligned((w.taps, count), np.int32)
    differences, rows = w.displacements() @ np.array(grid.steps[1:]), table
    if p.kind != "submanifold":
        differences += grid.origin
    if p.kind in ("transposed", "inverse"):
        differences, rows = -differences[::-1], table[::-1]
    line, found = w.kernel[-1] if w.dilation[-1] == 1 else 1, sources.distinct()
    chunk = _CHUNK if queries.rows is None else max(count, 1)  # or tasks would write all over each other's rows
    job = _Job(
        found.keys, found.rows, len(found.keys) - SENTINELS, queries.keys, queries.rows, count,
        differences, line, rows, count if rows is table else -count, chunk,
    )  # fmt: skip
    launch(_merge, plain(host(), "float32"), job, w.taps // line * -(-count // chunk), table.size * 64, 8 * _BATCH + 16)
    if p.kind == "submanifold" and sources.repeats:
        table[differences == 0] = np.arange(count)
    return table


def _build(p: RulebookProblem, coords: Array, targets: Array | None, size: Shape, out_size: Shape) -> Rulebook | None:
    """None if a site is outside these sizes, or repeats where that is not allowed."""
    reads_fine = p.kind in ("submanifold", "strided")
    grid = _Grid(p, size, out_size) if reads_fine else _Grid(p, out_size, size)
    source_keys, query_keys = (grid.fine_keys, grid.coarse_keys)[:: 1 if reads_fine else -1]
    sources = source_keys(coords)
    if sources is None or (sources.repeats and not p.lenient):
        return None
    if p.kind == "submanifold":
        return Rulebook(coords, _table(p, grid, sources, sources))
    sites = reached_sites(p, coords) if targets is None else targets
    queries = query_keys(sites)
    if queries is None or (queries.repeats and not p.lenient):
        return None
    return Rulebook(sites, _table(p, grid, sources, queries))


def _widened(p: RulebookProblem, coords: Array | None, size: Shape) -> Shape:
    """Raise for a bad site. Where the rules only warn, return a size that holds every site."""
    if coords is None:
        return size
    check_sites(coords, p.batch, size, p.lenient)
    return tuple(max(n, int(most) + 1) for n, most in zip(size, coords[:, 1:].max(0, initial=0), strict=True))


class Merge(Kernel):
    name = "merge"

    def run(self, p: RulebookProblem, state: None, /, coords: Array, targets: Array | None = None) -> Rulebook:
        if (book := _build(p, coords, targets, p.size, p.out_size)) is None:
            size, out_size = _widened(p, coords, p.size), _widened(p, targets, p.out_size)
            stride = p.window.stride if p.kind in ("transposed", "inverse") else (1,) * len(size)
            p.check_key_range(p.batch, tuple(max(n * s, m) for n, s, m in zip(size, stride, out_size, strict=True)))
            book = _build(p, coords, targets, size, size if p.kind == "submanifold" else out_size)
        assert book is not None
        return book


register_kernel(keys.RULEBOOK.op, Merge(), layout="coo")
