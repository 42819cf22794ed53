"""Filling a rulebook's table by merging two lists of sorted keys.

sources [n] (the input sites' keys), queries [m] (the outputs') and offsets [taps, rank] -> table [taps, m], int32.
Entry [tap, query] is the row of the source whose key is the query's plus the tap's difference of keys, or -1.

A task owns a run of queries, for up to three neighbouring taps. It holds a vector of queries in registers, and
compares every source between the first and the last of them with all at once. So a source is visited about once
for each line of taps, and no branch depends on whether it matches.
"""

import itertools
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.base.sizes import least, most
from oddconv.kernels.cpu.compiler.native import (
    Int32s,
    Int64s,
    Variant,
    address,
    lowest_bit,
    prefetch_to_write,
    registers,
)
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.keys import SENTINELS, KeyWidth, Numbers, require_fits
from oddconv.kernels.cpu.rulebook.site_keys import Keys
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.vector import bits, load, splat, splat_int, store, store_part, where

_TAPS = 3  # in a pass over the sources
_UNROLLED = 4  # sources between two looks at the end
_AHEAD = 256  # entries between a store and the line that is asked for with it
_TASKS = 64  # wanted, of at least `_SHORTEST` queries
_SHORTEST = 512
_LONGEST = 8192
_ENTRY_WORK = 32  # multiply-adds in the time that an entry takes


def _passes(offsets: Array) -> Array:
    """Group the taps into passes over the sources, each of up to `_TAPS` neighbours along the last axis.

    Returns [passes, 1 + _TAPS]: the number of taps, then the taps in order, padded by repeating the last.
    """
    rows = []
    places = offsets.tolist()
    in_order = sorted(range(len(places)), key=places.__getitem__)
    for _, members in itertools.groupby(in_order, key=lambda tap: places[tap][:-1]):
        line = list(members)
        for first in range(0, len(line), _TAPS):
            own = line[first : first + _TAPS]
            rows.append([len(own), *own, *own[-1:] * (_TAPS - len(own))])
    return np.array(rows, np.int64)


class _Job(NamedTuple):
    sources: Numbers
    source_rows: Int32s  # null if the sources are in order; likewise the queries
    source_count: int
    queries: Numbers
    query_rows: Int32s
    query_count: int
    passes: Int64s
    offsets: Int64s  # [taps, rank]
    rank: int
    steps: Int64s  # [rank]
    origin: int  # a tap's difference of keys is `origin + offsets[tap] @ steps`
    table: Int32s
    chunk: int
    blanking: int  # whether this launch only writes -1, for queries that are not in order


class _Scratch(NamedTuple):
    found: Int32s  # [_TAPS, SENTINELS]


@inline
def _first_not_below(sources: Numbers, count: int, key: int) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if sources[middle] < key else (low, middle)
    return low


@inline
def _compare(v: Variant, job: _Job, cursor: int, wanted: Numbers, found: Int32s, last: int, next_first: int) -> int:
    """Go through the sources from `cursor` up to the key `last`. Return a place at or before that of `next_first`."""
    sources = job.sources
    rows = job.source_rows
    resume = cursor
    while sources[cursor] <= last:
        resume = cursor if sources[cursor] <= next_first else resume
        for i in range(_UNROLLED):
            key = splat(v, sources[cursor + i])
            row = splat_int(v, rows[cursor + i] if address(rows) else cursor + i)
            for tap in range(_TAPS):
                found[tap] = where(wanted[tap] == key, row, found[tap])
        cursor += _UNROLLED
    return resume


@inline
def _scatter(
    v: Variant, job: _Job, found: Int32s, taps: int, starts: Int64s, first: int, count: int, s: _Scratch
) -> None:
    left = 0
    for tap in range(_TAPS):
        store(s.found + tap * SENTINELS, found[tap])
        left |= (bits(found[tap] >= splat_int(v, 0)) & (1 << count) - 1) << tap * SENTINELS
    left &= (1 << taps * SENTINELS) - 1
    while left:
        bit = lowest_bit(left)
        job.table[starts[bit >> 4] + job.query_rows[first + (bit & SENTINELS - 1)]] = s.found[bit]
        left &= left - 1


def _match(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    number, chunk = divmod(index, -(-job.query_count // job.chunk))
    own = job.passes + number * (1 + _TAPS)
    begin = chunk * job.chunk
    taps = own[0]
    end = min(begin + job.chunk, job.query_count)
    starts = registers(0)
    differences = registers(0)
    for tap in range(_TAPS):
        starts[tap] = own[1 + tap] * job.query_count
    if job.blanking:
        for tap in range(taps):
            for i in range(begin, end, v.lanes):
                store_part(v, job.table + (starts[tap] + i), splat_int(v, -1), end - i)
        return
    for tap in range(_TAPS):
        differences[tap] = job.origin
        for axis in range(job.rank):
            differences[tap] += job.offsets[own[1 + tap] * job.rank + axis] * job.steps[axis]
    low, high = min(differences[0], differences[_TAPS - 1]), max(differences[0], differences[_TAPS - 1])
    cursor = _first_not_below(job.sources, job.source_count, job.queries[begin] + low)
    wanted = registers(splat(v, 0))
    found = registers(splat_int(v, 0))
    for first in range(begin, end, v.lanes):
        count = min(end - first, v.lanes)
        for tap in range(_TAPS):
            wanted[tap], found[tap] = load(v, job.queries + first) + splat(v, differences[tap]), splat_int(v, -1)
        while job.sources[cursor + 2 * _UNROLLED] < job.queries[first] + low:
            cursor += 2 * _UNROLLED
        last = job.queries[first + count - 1] + high
        next_first = job.queries[min(first + count, end - 1)] + low
        cursor = _compare(v, job, cursor, wanted, found, last, next_first)
        if address(job.query_rows):
            _scatter(v, job, found, taps, starts, first, count, scratch)
        else:
            for tap in range(_TAPS):
                if tap < taps:
                    store_part(v, job.table + (starts[tap] + first), found[tap], count)
                    prefetch_to_write(job.table + (starts[tap] + first + _AHEAD))


class Matching:
    """Records the table [taps, count] of the taps with these `offsets` [taps, rank], as the output `table`."""

    def __init__(self, plan: Plan, offsets: Array, count: int, memory: int) -> None:
        taps, rank = offsets.shape
        require_fits(plan, "the rulebook", (taps, count), 4, memory)
        passes = _passes(offsets)
        chunk = least(most(count * len(passes) // _TASKS, _SHORTEST), _LONGEST) & -SENTINELS
        self.table: View = plan.output("table", (taps, count), "int32")
        self._plan = plan
        self._tasks = len(passes) * -(-count // chunk)
        self._work = taps * count * _ENTRY_WORK
        self._blanking = _Job(
            sources=None,
            source_rows=None,
            source_count=0,
            queries=None,
            query_rows=None,
            query_count=count,
            passes=plan.constant(passes),
            offsets=plan.constant(offsets),
            rank=rank,
            steps=None,
            origin=0,
            table=self.table,
            chunk=chunk,
            blanking=True,
        )

    def _launch(self, width: KeyWidth, job: _Job) -> None:
        scratch = _Scratch(found=_TAPS * SENTINELS)
        for v in width.variants(self._plan):
            self._plan.launch(_match, v._replace(rank=0), job, tasks=self._tasks, work=self._work, scratch=scratch)

    def blank(self, width: KeyWidth) -> None:
        """Fill the table with -1."""
        self._launch(width, self._blanking)

    def match(self, width: KeyWidth, sources: Keys, queries: Keys, steps: Shape, origin: int = 0) -> None:
        """Fill the table. A tap adds `origin + offsets[tap] @ steps` to a query's key. Sources must be distinct."""
        with self._plan.when(queries.rows):
            self.blank(width)
        job = self._blanking._replace(
            sources=sources.keys,
            source_rows=sources.rows,
            source_count=sources.length,
            queries=queries.keys,
            query_rows=queries.rows,
            steps=self._plan.integers(steps),
            origin=origin,
            blanking=False,
        )
        self._launch(width, job)
