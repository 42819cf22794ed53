"""Turning sites into sorted integer keys.

coords [n, 1 + rank] -> `Keys`: keys [n + SENTINELS] in rising order, and each key's row. A task encodes a chunk of
rows, and notes whether they are in order already, in which case nothing is sorted.
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.native import Int32s, Int64s, Variant, address, registers
from oddconv.kernels.cpu.rulebook.keys import SENTINELS, Coords, Numbers, chunk_size, coordinate, coords_of
from oddconv.kernels.cpu.rulebook.sorting import COUNT, GREATEST, LEAST, sort_now
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.launch import Launch
from oddconv.ops.bounds import Bounds
from oddconv.ops.indices import Indices

_OUTSIDE = 1
_UNSORTED = 2


class Numbering(NamedTuple):
    """A site's key is `origin + (coords - lows) @ steps`, if no difference is negative or reaches its limit."""

    limits: Shape
    steps: Shape
    origin: int
    lows: Shape | None = None  # zeros


class _Job(NamedTuple):
    coords: Coords
    order: Int32s  # the row behind each key; null for each its own
    numbering: Int64s  # its limits, steps, lows and origin
    chunk: int
    keys: Numbers
    summary: Int64s  # [tasks, 3]
    flags: Int64s  # [tasks]


def _encode(v: Variant, job: _Job, index: int) -> None:
    first, end = index * job.chunk, min((index + 1) * job.chunk, job.coords.rows)
    signs = 0
    unsorted = False
    previous = -1
    least = 2**63 - 1
    greatest = 0
    lasts = registers(0)
    steps = registers(0)
    lows = registers(0)
    for axis in range(v.rank + 1):
        lasts[axis], steps[axis] = job.numbering[axis] - 1, job.numbering[v.rank + 1 + axis]
        lows[axis] = job.numbering[2 * (v.rank + 1) + axis]
    origin = job.numbering[3 * (v.rank + 1)]
    for i in range(max(first - 1, 0), end):
        key = origin
        row = job.order[i] if address(job.order) else i
        for axis in range(v.rank + 1):
            position = coordinate(job.coords, row, axis) - lows[axis]
            signs |= position | lasts[axis] - position
            key += position * steps[axis]
        unsorted |= key <= previous
        least, greatest = min(least, key), max(greatest, key)
        job.keys[i] = previous = key
    summary = job.summary + 3 * index
    summary[COUNT] = end - first
    summary[LEAST] = least
    summary[GREATEST] = greatest
    job.flags[index] = (signs < 0) * _OUTSIDE + unsorted * _UNSORTED


class Keys(NamedTuple):
    """Keys in rising order, with `SENTINELS` after them. Equal keys are in the order of their rows."""

    keys: Array
    rows: Array | None  # each key's row, or None if they were in order already
    repeats: bool

    def distinct(self) -> "Keys":
        """Only the first row of each site."""
        if self.rows is None or not self.repeats:
            return self
        first = np.append(True, self.keys[1:] != self.keys[:-1])
        first[-SENTINELS:] = True
        return Keys(self.keys[first], self.rows[first], False)


def bounds_of(sites: Indices) -> Bounds:
    """A bounding box of the sites, cached on them. The kernel that made them may have stored a looser one."""
    return sites.derived(Bounds, lambda: Bounds.of(sites.array))


def sorted_keys(v: Variant, sites: Indices, numbering: Numbering, team: Team) -> Keys | None:
    """The sites' sorted keys, cached on them; None if a site is outside the numbering's limits."""
    return sites.derived(("keys", numbering, v.dtype), lambda: _sorted_keys(v, sites, numbering, team))


def _sorted_keys(v: Variant, sites: Indices, numbering: Numbering, team: Team) -> Keys | None:
    """The keys differ from numbering to numbering, but their order does not, so the sites are sorted once."""
    count = len(sites.array)
    rows = sites.known.get("sorted rows")
    chunk = chunk_size(count)
    lows = numbering.lows or (0,) * len(numbering.limits)
    keys = buffers.empty((count + SENTINELS,), v.dtype)
    flags = np.empty(-(-count // chunk), np.int64)
    job = _Job(
        coords=coords_of(sites.array),
        order=rows,
        numbering=np.array((*numbering.limits, *numbering.steps, *lows, numbering.origin), np.int64),
        chunk=chunk,
        keys=keys,
        summary=np.empty((len(flags), 3), np.int64),
        flags=flags,
    )
    Launch(_encode, v._replace(lanes=1), job).run(team, tasks=len(flags), work=count * 128)
    keys[count:] = (1 << 8 * v.itemsize - 1) - 1
    found = int(np.bitwise_or.reduce(flags))
    if found & _OUTSIDE:
        return None
    if rows is not None or not found:
        return Keys(keys, rows, repeats=bool(found))
    rows = buffers.empty(keys.shape, np.int32)
    distinct = sort_now(v, keys[:count], rows, job.summary, chunk, team)[:, 1].sum()
    sites.known["sorted rows"] = rows
    return Keys(keys, rows, repeats=bool(distinct < count))
