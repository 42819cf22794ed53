"""Rulebooks by merging: sort the sites' keys once, then walk them with one cursor for each line of taps.

A layer links a finer grid to a coarser one (the same, if submanifold): fine + padding = coarse * stride +
tap * dilation. Both sets of sites get keys on the padded fine grid, where a tap is a constant difference of
keys and cannot wrap into the next line. A task owns a run of outputs for one line of taps along the last axis.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.native import (
    Int32s,
    Int64s,
    Variant,
    address,
)
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.site_keys import SENTINELS, Keys, reached_sites, sorted_keys
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.launch import Launch
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import (
    count_below,
    splat_int,
    store_part,
)
from oddconv.ops.checks import Array, Shape
from oddconv.ops.indices import Indices
from oddconv.ops.memory import check_fits
from oddconv.ops.rulebook import MAKE_SITES, RULEBOOK, Rulebook, RulebookProblem, check_sites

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


class _Scratch(NamedTuple):
    queries: Int32s
    places: Int32s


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


def _merge(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    line, chunk = divmod(index, -(-job.query_count // job.chunk))
    difference, table = job.differences[line * job.line], job.table + line * job.line * job.tap_step
    begin, end = chunk * job.chunk, min((chunk + 1) * job.chunk, job.query_count)
    for tap in range(job.line):
        for i in range(begin, end, v.lanes):
            store_part(v, table + (tap * job.tap_step + i), splat_int(v, -1), end - i)
    queries, places = scratch
    for first in range(begin, end, _BATCH):
        for n in range(_near(job, difference, first, min(_BATCH, end - first), queries, places)):
            i, place = queries[n], places[n]
            cell, key = table + (job.query_rows[i] if address(job.query_rows) else i), job.queries[i] + difference
            for tap in range(job.line):
                found = job.sources[place] == key + tap
                cell[tap * job.tap_step] = (job.source_rows[place] if address(job.source_rows) else place) | found - 1
                place += found


class _Grid:
    """The numbering of the padded fine grid, wide enough for sources within `size` and outputs within `out_size`."""

    def __init__(self, p: RulebookProblem, size: Shape, out_size: Shape, team: Team) -> None:
        w, (fine, coarse) = p.window, (size, out_size) if p.reads_finer else (out_size, size)
        axes = zip(fine, w.pad_begin, coarse, w.stride, w.span, strict=True)
        extents = [max(n + pad, (m - 1) * stride + span) for n, pad, m, stride, span in axes]
        self._steps = tuple(math.prod(extents[axis:]) for axis in range(w.rank + 1))
        self._origin = sum(pad * step for pad, step in zip(w.pad_begin, self._steps[1:], strict=True))
        self._p, self._fine, self._coarse, self._team = p, fine, coarse, team

    def keys(self, sites: Indices, fine: bool) -> Keys | None:
        """None if a site is outside, or repeats where that is not allowed."""
        p = self._p
        if fine:
            keys = sorted_keys(sites, (p.batch, *self._fine), self._steps, self._origin, self._team)
        else:
            steps = tuple(step * stride for step, stride in zip(self._steps, (1, *p.window.stride), strict=True))
            keys = sorted_keys(sites, (p.batch, *self._coarse), steps, 0, self._team)
        return None if keys is None or (keys.repeats and not p.lenient) else keys

    def rulebook(self, sources: Keys, queries: Keys) -> Rulebook:
        p, w, count = self._p, self._p.window, len(queries.keys) - SENTINELS
        check_fits("the rulebook", (w.taps, count), 4)
        table = buffers.empty((w.taps, count), np.int32)
        differences, rows = w.displacements() @ np.array(self._steps[1:]), table
        if p.kind != "submanifold":
            differences += self._origin
        if not p.reads_finer:
            differences, rows = -differences[::-1], table[::-1]
        found = sources.distinct()
        job = _Job(
            sources=found.keys,
            source_rows=found.rows,
            source_count=len(found.keys) - SENTINELS,
            queries=queries.keys,
            query_rows=queries.rows,
            query_count=count,
            differences=differences,
            line=w.kernel[-1] if w.dilation[-1] == 1 else 1,
            table=rows,
            tap_step=count if rows is table else -count,
            chunk=_CHUNK if queries.rows is None else max(count, 1),  # or tasks would write all over each other's rows
        )
        merge = Launch(_merge, plain(host(), "float32"), job, _Scratch(queries=_BATCH + 2, places=_BATCH + 2))
        merge.run(self._team, tasks=w.taps // job.line * -(-count // job.chunk), work=table.size * 64)
        if p.kind == "submanifold" and sources.repeats:
            table[differences == 0] = np.arange(count)
        return p.rulebook(table, distinct=not queries.repeats)


def _build(
    p: RulebookProblem, grid: _Grid, coords: Indices, targets: Indices | None, team: Team
) -> tuple[Array, Rulebook] | None:
    """None if the grid refuses some site."""
    if (sources := grid.keys(coords, fine=p.reads_finer)) is None:
        return None
    new = reached_sites(p, coords.array, team) if p.kind in MAKE_SITES else coords.array[:0].copy()
    queries = sources if p.kind == "submanifold" else grid.keys(targets or Indices(new), fine=not p.reads_finer)
    return None if queries is None else (new, grid.rulebook(sources, queries))


def _widened(p: RulebookProblem, sites: Indices | None, size: Shape) -> Shape:
    """Raise for a bad site. Where the rules only warn, return a size that holds every site."""
    if sites is None:
        return size
    check_sites(sites.array, p.batch, size, p.lenient)
    return tuple(max(n, int(most) + 1) for n, most in zip(size, sites.array[:, 1:].max(0, initial=0), strict=True))


class Merge(Bound):
    name = "merge"

    def __init__(self, spec: object, target: None) -> None:
        """Every size here follows from the sites."""

    def reshape(self, call: Call) -> Run:
        p, team = call.problem, call.team
        declared = _Grid(p, p.size, p.out_size, team)

        def run(operands: Operands) -> tuple[Array, Rulebook]:
            coords, targets = (call.native(operands.get(name)) for name in ("coords", "targets"))
            check_fits("the rulebook", (p.window.taps, max(len(coords.array), 1)), 4)
            if (built := _build(p, declared, coords, targets, team)) is None:
                size, out_size = _widened(p, coords, p.size), _widened(p, targets, p.out_size)
                fine, coarse = (size, out_size) if p.reads_finer else (out_size, size)
                axes = zip(fine, coarse, p.window.stride, strict=True)
                p.check_key_range(p.batch, tuple(max(n, m * stride) for n, m, stride in axes))
                wider = _Grid(p, size, size if p.kind == "submanifold" else out_size, team)
                built = _build(p, wider, coords, targets, team)
            assert built is not None
            return built

        return run


serve(RULEBOOK, Merge)
