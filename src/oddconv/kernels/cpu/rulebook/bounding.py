"""The bounding box of some sites.

coords [n, 1 + rank] -> each chunk's corners [2 * tasks, 1 + rank] -> the same task again -> corners [2, 1 + rank].
"""

from typing import NamedTuple

from oddconv.base.checks import Shape
from oddconv.base.sizes import equal, most, volume
from oddconv.kernels.cpu.compiler.native import Int64s, Variant, registers
from oddconv.kernels.cpu.rulebook.inputs import SitesInput
from oddconv.kernels.cpu.rulebook.keys import Coords, chunk_size, coordinate, coords_in, require_row_count
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.ops.bounds import KEY_LIMIT, TOO_FAR_APART, Bounds, gaps

_ROW_WORK = 48  # multiply-adds in the time that a row takes


class _Job(NamedTuple):
    coords: Coords
    chunk: int
    corners: Int64s  # [tasks, 2, 1 + rank]


def _bound(v: Variant, job: _Job, index: int) -> None:
    first = index * job.chunk
    end = min(first + job.chunk, job.coords.rows)
    lows = registers(0)
    highs = registers(0)
    for axis in range(v.rank + 1):
        lows[axis] = 2**63 - 1 if first < end else 0
        highs[axis] = ~lows[axis] if first < end else 0
    for row in range(first, end):
        for axis in range(v.rank + 1):
            position = coordinate(job.coords, row, axis)
            lows[axis] = min(lows[axis], position)
            highs[axis] = max(highs[axis], position)
    corners = job.corners + 2 * index * (v.rank + 1)
    for axis in range(v.rank + 1):
        corners[axis] = lows[axis]
        corners[v.rank + 1 + axis] = highs[axis]


def bounding_box(plan: Plan, sites: SitesInput) -> Bounds:
    """Record the search for the box, unless it is known. That of no sites is all zeros."""
    rows = sites.coords.rows
    columns = sites.rank + 1
    require_row_count(plan, rows)
    with plan.when(equal(sites.is_bounded, 0)):
        v = Variant(rank=sites.rank)
        chunk = chunk_size(rows)
        tasks = most(-(-rows // chunk), 1)
        corners = plan.temporary((2 * tasks, columns), "int64")
        plan.launch(_bound, v, _Job(sites.coords, chunk, corners), tasks=tasks, work=rows * _ROW_WORK)
        plan.launch(_bound, v, _Job(coords_in(corners), 2 * tasks, sites.bounds), tasks=1, work=0)
    found = View.dense(sites.bounds, (2, columns), "int64")
    ends = tuple(plan.read(found, index) for index in range(2 * columns))
    return Bounds(ends[:columns], ends[columns:])


def checked_extent(plan: Plan, bounds: Bounds, cell: Shape | None = None) -> Shape:
    """`Bounds.extent`, with its check recorded."""
    extent = bounds.sides(cell)
    corner = gaps(len(extent))
    plan.require(volume(extent) < KEY_LIMIT, TOO_FAR_APART.format(corner, corner), *bounds.low, *bounds.high)
    return extent
