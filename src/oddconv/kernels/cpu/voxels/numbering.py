"""Numbering the points' voxels in order of first appearance, with a hash table. `ops.voxels` defines the results.

Only this step is serial. Sorted voxels are numbered so too, and then their keys are sorted: there are fewer of those
than of the points'.
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.sizes import LARGEST, choose, least
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Int64s, Variant, address
from oddconv.kernels.cpu.ordering import sort_keys
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.recorded import readable
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.zeros import clear
from oddconv.kernels.cpu.voxels.cells import CHUNK, Grid, cells_of, limits_of, locate
from oddconv.ops.voxels import VOXELS, VoxelProblem

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # 2**64 over the golden ratio; its multiples' leading bits are evenly spread


class _Numbering(NamedTuple):
    voxel_of_point: Int64s  # at first, each point's key
    place: Int64s  # or null
    points: int
    slots: Int32s  # [2**bits]: a voxel's number plus one, or 0. Over half of them stay 0.
    bits: int
    room: int  # the most voxels
    keys: Int64s  # [room]
    counts: Int32s  # [room]
    found: Int64s  # [1]: the number of voxels


def _number(v: Variant, job: _Numbering, index: int) -> None:
    mask = (1 << job.bits) - 1
    clear(job.slots, mask + 1)
    found = 0
    for point in range(job.points):
        key = job.voxel_of_point[point]
        voxel = -1
        place = -1
        if key >= 0:
            slot = key * _GOLDEN >> 64 - job.bits & mask
            voxel = job.slots[slot] - 1
            while voxel >= 0 and job.keys[voxel] != key:
                slot = slot + 1 & mask
                voxel = job.slots[slot] - 1
            if voxel >= 0:
                place = job.counts[voxel]
                job.counts[voxel] = place + 1
            elif found < job.room:
                voxel = found
                place = 0
                found = found + 1
                job.slots[slot] = found
                job.keys[voxel] = key
                job.counts[voxel] = 1
        job.voxel_of_point[point] = voxel
        if address(job.place):
            job.place[point] = place
    job.found[0] = found


class _Counting(NamedTuple):
    counts: Int32s  # in order of first appearance
    order: Int32s  # each sorted voxel's place in that order; null if they are not sorted
    ranks: Int32s  # receives the inverse of `order`
    voxels: int
    most: int
    out: Floats  # of the variant's dtype, which here is an integer type


def _count(v: Variant, job: _Counting, index: int) -> None:
    for voxel in range(index * CHUNK, min((index + 1) * CHUNK, job.voxels)):
        source = voxel
        if address(job.order):
            source = job.order[voxel]
            job.ranks[source] = voxel
        job.out[voxel] = min(job.counts[source], job.most)


class _Renumbering(NamedTuple):
    voxel_of_point: Int64s
    points: int
    ranks: Int32s


def _renumber(v: Variant, job: _Renumbering, index: int) -> None:
    for point in range(index * CHUNK, min((index + 1) * CHUNK, job.points)):
        voxel = job.voxel_of_point[point]
        if voxel >= 0:
            job.voxel_of_point[point] = job.ranks[voxel]


class Assigned(NamedTuple):
    """The outputs of `ops.voxels`, as those of a plan."""

    cells: View
    counts: View
    voxel_of_point: View
    place: View


def assign(
    plan: Plan,
    positions: View,
    grid: Grid,
    *,
    max_voxels: int,
    sort: int = False,
    places: int = True,
    max_count: int = LARGEST,
    dtype: str = "int64",
) -> Assigned:
    """Record the assignment of points to voxels. `counts` stop at `max_count`; they and `cells` have `dtype`."""
    points = positions.shape[0]
    plan.require(points < 2**31, "a cloud must have fewer than 2**31 points, got {}; split it", points)
    voxel_of_point = plan.output("voxel_of_point", (points,), "int64")
    place = plan.output("place", (choose(places, points, 0),), "int64")
    locate(plan, positions, grid, voxel_of_point)

    room = least(points, max_voxels)
    bits = room.bit_length() + 1
    job = _Numbering(
        voxel_of_point=voxel_of_point,
        place=choose(places, place.start, 0),
        points=points,
        slots=plan.temporary((1 << bits,), "int32"),
        bits=bits,
        room=room,
        keys=plan.temporary((room,), "int64"),
        counts=plan.temporary((room,), "int32"),
        found=plan.temporary((1,), "int64"),
    )
    plan.launch(_number, Variant(), job, tasks=1, work=0)
    voxels = plan.read(job.found)
    keys = job.keys.part(0, 0, voxels)

    with plan.when(sort):
        order = sort_keys(plan, keys)
        ranks = plan.temporary((voxels,), "int32")
    cells = cells_of(plan, keys, grid, dtype)
    counts = plan.output("counts", (voxels,), dtype)
    counting = _Counting(job.counts, order, ranks, voxels, max_count, counts)
    plan.launch(_count, Variant(dtype), counting, tasks=-(-voxels // CHUNK), work=voxels * 16)
    with plan.when(sort):
        renumbering = _Renumbering(voxel_of_point, points, ranks)
        plan.launch(_renumber, Variant(), renumbering, tasks=-(-points // CHUNK), work=points * 32)
    return Assigned(cells, counts, voxel_of_point, place)


class Hashed(Bound[VoxelProblem]):
    """One plan serves every grid, since a grid that is fitted to its cloud never comes again."""

    name = "hashed"

    def __init__(self, spec: str, target: None) -> None:
        plan = Plan()
        given = plan.argument
        axes = given("axes")
        positions = View(given("positions"), (given("points"), axes), (given("point_step"), given("axis_step")), spec)
        grid = Grid(View.dense(given("limits"), (axes, 3), spec), View.dense(given("sizes"), (axes,), "int64"))
        assign(plan, positions, grid, max_voxels=given("max_voxels"), sort=given("sort"), places=given("places"))
        self._executor = Executor(plan)

    def reshape(self, call: Call[VoxelProblem]) -> Run:
        p = call.problem
        arguments: dict[str, int | Array] = {
            "points": p.points,
            "axes": len(p.grid),
            "limits": limits_of(p.origin, p.voxel_size, p.end, p.dtype),
            "sizes": np.array(p.grid, np.int64),
            "max_voxels": min(p.max_voxels, p.points),
            "sort": p.sort,
            "places": p.places,
        }

        def run(operands: Operands) -> tuple[Array, ...]:
            positions = readable(call.native(operands["positions"]), order="K")
            point_step, axis_step = (stride // positions.itemsize for stride in positions.strides)
            outputs = self._executor(
                call.team, call.frame, positions=positions, point_step=point_step, axis_step=axis_step, **arguments
            )
            return tuple(outputs[name] for name in Assigned._fields)

        return run


serve(VOXELS, Hashed)
