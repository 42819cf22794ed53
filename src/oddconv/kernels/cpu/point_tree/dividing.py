"""Putting rows in an order in which each aligned run of 2**n is a compact piece of the cloud.

A run is sorted roughly along its longest axis, by one pass of a counting sort, and then cut into four. Boxes are
measured afterwards, so a poor cut costs time but changes no answer. The sort is stable, so equal points stay in the
order of their rows, and a search can stop at the first of them.
"""

from typing import NamedTuple

from oddconv.kernels.cpu.compiler.native import Floats, Int32s, registers
from oddconv.kernels.cpu.compiler.translate import inline, routine

BUCKETS = 256
_PROBES = 16  # points that stand for a run's extent
_REFINEMENTS = 6


class Rows(NamedTuple):
    """The rows being ordered, and two more arrays of their length to work in."""

    points: Floats  # [n, 3]
    rows: Int32s
    spare: Int32s
    buckets: Int32s


@routine
def _sort_roughly(r: Rows, begin: int, end: int, ends: Int32s) -> None:
    """It leaves in `ends` where each bucket ends. The outer buckets take what lies beyond the probes."""
    count = end - begin
    lows = registers(0.0)
    highs = registers(0.0)
    for axis in range(3):
        lows[axis] = highs[axis] = r.points[3 * r.rows[begin] + axis]
    for probe in range(1, _PROBES):
        point = r.points + 3 * r.rows[begin + probe * (count - 1) // (_PROBES - 1)]
        for axis in range(3):
            lows[axis], highs[axis] = min(lows[axis], point[axis]), max(highs[axis], point[axis])
    longest = count % 3  # if the probes are all equal
    for axis in range(3):
        longest = axis if highs[axis] - lows[axis] > highs[longest] - lows[longest] else longest
    last = min(count, BUCKETS) - 1
    low = lows[longest]
    scale = (last - 2) / max(highs[longest] - low, 1e-300)
    for bucket in range(last + 1):
        ends[bucket] = 0
    for i in range(begin, end):
        place = (r.points[3 * r.rows[i] + longest] - low) * scale + 1
        bucket = int(min(place if place > 0 else 0.0, last))
        r.buckets[i] = bucket
        r.spare[i] = r.rows[i]
        ends[bucket] += 1
    start = begin
    for bucket in range(last + 1):
        ends[bucket], start = start, start + ends[bucket]
    for i in range(begin, end):
        r.rows[ends[r.buckets[i]]] = r.spare[i]
        ends[r.buckets[i]] += 1


@inline
def _bucket_at(ends: Int32s, begin: int, place: int) -> tuple[int, int]:
    bucket = 0
    while ends[bucket] <= place:
        bucket += 1
    return (ends[bucket - 1] + 0 if bucket else begin), ends[bucket] + 0


@inline
def _cut(r: Rows, begin: int, end: int, piece: int, ends: Int32s) -> None:
    """Sort a run for cuts after every `piece` rows. Where a cut falls in a crowded bucket, that is sorted again."""
    _sort_roughly(r, begin, end, ends)
    crowded = registers(0)
    cuts = (end - begin - 1) // piece if piece >= BUCKETS // 4 else 0
    for cut in range(cuts):
        crowded[2 * cut], crowded[2 * cut + 1] = _bucket_at(ends, begin, begin + (cut + 1) * piece)
    for cut in range(cuts):
        low, high = crowded[2 * cut], crowded[2 * cut + 1]
        before = end - begin
        for _ in range(_REFINEMENTS):
            if not piece // 2 < high - low < before:
                break
            _sort_roughly(r, low, high, ends)
            before = high - low
            low, high = _bucket_at(ends, low, begin + (cut + 1) * piece)


@routine
def divide(r: Rows, begin: int, end: int, smallest: int, ends: Int32s) -> None:
    """Order the rows from `begin` to `end`, down to pieces of `smallest`. `ends` has room for `BUCKETS`."""
    piece = smallest
    while 4 * piece < end - begin:
        piece *= 4
    while piece >= smallest:
        for first in range(begin, end - piece, 4 * piece):
            _cut(r, first, min(first + 4 * piece, end), piece, ends)
        piece >>= 2
