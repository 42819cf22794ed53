"""Turning sites into sorted integer keys.

coords [n, 1 + rank] -> `Keys`: keys [n + SENTINELS] in rising order, and each key's row. A task encodes a chunk of
rows, and notes whether they are in order already, in which case nothing is sorted.
"""

from typing import NamedTuple

from oddconv.base.checks import Shape
from oddconv.base.sizes import equal, most
from oddconv.kernels.cpu.compiler.native import Int32s, Int64s, Variant, address, fetch_add, registers
from oddconv.kernels.cpu.rulebook.inputs import SitesInput
from oddconv.kernels.cpu.rulebook.keys import (
    SENTINELS,
    Coords,
    KeyWidth,
    Numbers,
    chunk_size,
    coordinate,
    write_integers,
    write_sentinels,
)
from oddconv.kernels.cpu.rulebook.sorting import COUNT, GREATEST, LEAST, sort_either
from oddconv.kernels.cpu.runtime.plan import Plan

_OUTSIDE, _UNSORTED = range(2)  # the tallies of chunks
_ROW_WORK = 128  # multiply-adds in the time that a row takes


class Numbering(NamedTuple):
    """A site's key is `origin + (coords - lows) @ steps`, where no difference is negative or reaches its limit."""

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
    tallies: Int64s  # [2]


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
    if signs < 0:
        fetch_add(job.tallies + _OUTSIDE, 1)
    if unsorted:
        fetch_add(job.tallies + _UNSORTED, 1)
    if end == job.coords.rows:
        write_sentinels(v, job.keys + end)


class Keys(NamedTuple):
    """Keys in rising order, with `SENTINELS` after them. Equal keys are in the order of their rows."""

    keys: int  # their address
    rows: int  # the address of each key's row, or 0 if they were in order already
    length: int
    repeats: int  # whether any two are equal


def sorted_keys(plan: Plan, width: KeyWidth, sites: SitesInput, numbering: Numbering) -> Keys:
    """Record the keys of sites whose bounding box is within the numbering's limits.

    If they have to be sorted, their order is an output with the sites' name.
    """
    count = sites.coords.rows
    chunk = chunk_size(count)
    tasks = most(-(-count // chunk), 1)
    lows = numbering.lows or (0,) * len(numbering.limits)
    job = _Job(
        coords=sites.coords,
        order=sites.order,
        numbering=plan.integers((*numbering.limits, *numbering.steps, *lows, numbering.origin)),
        chunk=chunk,
        keys=width.temporary(plan, count + SENTINELS),
        summary=plan.temporary((tasks, 3), "int64"),
        tallies=plan.temporary((2,), "int64"),
    )
    write_integers(plan, job.tallies.start, (0, 0))
    for v in width.variants(plan):
        plan.launch(_encode, v._replace(lanes=1), job, tasks=tasks, work=count * _ROW_WORK)
    message = f"{sites.name} were changed in place after a layer had read them; give the new sites a new array"
    plan.require(equal(plan.read(job.tallies, _OUTSIDE), 0), message)
    is_unsorted = plan.read(job.tallies, _UNSORTED) > 0
    with plan.when(is_unsorted & equal(sites.order, 0)):
        order = plan.output(sites.name, (count + SENTINELS,), "int32")
        distinct = sort_either(plan, width, job.keys, count, order, job.summary, chunk).distinct
    # In an order that was known, only equal keys are out of place. Nothing is sorted then, so `distinct` is 0.
    return Keys(job.keys, sites.order + order.start, count, repeats=is_unsorted & (distinct < count))
