"""Hard voxelisation: points [n, F] -> voxels [V, P, F], each with its first P points and then zeros."""

from typing import NamedTuple

from oddconv.base.sizes import volume
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.zeros import clear
from oddconv.kernels.cpu.voxels.cells import CHUNK, Grid
from oddconv.kernels.cpu.voxels.numbering import assign

_CLEARED = 1 << 15  # elements in a task


class _Job(NamedTuple):
    points: Floats
    count: int  # type: ignore[assignment]
    width: int
    voxel_of_point: Int64s
    place: Int64s
    voxels: int
    max_points: int
    out: Floats
    clearing: int  # whether this is the first launch


def _fill(v: Variant, job: _Job, index: int) -> None:
    if job.clearing:
        first = index * _CLEARED
        clear(job.out + first, min(_CLEARED, job.voxels * job.max_points * job.width - first))
        return
    for point in range(index * CHUNK, min((index + 1) * CHUNK, job.count)):
        voxel = job.voxel_of_point[point]
        place = job.place[point]
        if 0 <= voxel < job.voxels and 0 <= place < job.max_points:
            source = job.points + point * job.width
            target = job.out + (voxel * job.max_points + place) * job.width
            for column in range(job.width):
                target[column] = source[column]


def padded(plan: Plan, points: View, counts: View, voxel_of_point: View, place: View, max_points: int) -> list[View]:
    """Record the output `voxels`, from the results of `assign`. Of `counts` only the length matters."""
    count, width = points.shape
    shape = (counts.shape[0], max_points, width)
    size = volume(shape)
    plan.require(size < 2**60, "voxels of shape [{}, {}, {}] are too large; keep fewer points in each", *shape)
    out = plan.output("voxels", shape, points.dtype)
    v = Variant(points.dtype)
    job = _Job(points, count, width, voxel_of_point, place, shape[0], max_points, out, clearing=True)
    plan.launch(_fill, v, job, tasks=-(-size // _CLEARED), work=size * 4)
    plan.launch(_fill, v, job._replace(clearing=False), tasks=-(-count // CHUNK), work=count * (width + 8) * 16)
    return [out]


pad_arrays = Recorded(padded)


def hard_voxels(plan: Plan, points: View, grid: Grid, max_voxels: int, max_points: int) -> list[View]:
    """Record all of it. Returns the voxels, their cells and counts in int32, and each point's voxel or -1."""
    found = assign(plan, points, grid, max_voxels=max_voxels, max_count=max_points, dtype="int32")
    (voxels,) = padded(plan, points, found.counts, found.voxel_of_point, found.place, max_points)
    return [voxels, found.cells, found.counts, found.voxel_of_point]
