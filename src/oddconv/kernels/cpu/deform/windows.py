"""The image's gradient as partial sums: any output can add to any pixel, so each task adds into a private window.

offset -> `banding` -> bands [N, count, 5]; tasks fill sums [cuts, groups, blocks, pixels, channels]; `add_windows` adds
them into the gradient [N, C, pixels].

An image's outputs are cut into bands, and a band's window is the run of pixels that its samples touch. Small offsets
give short windows. Where they would take too much memory, neighbouring bands are joined. That follows from the
operands alone, and windows are added in order, so the thread count changes no bit.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Call, Operands
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant
from oddconv.kernels.cpu.deform import sampling
from oddconv.kernels.cpu.deform.sampling import Geometry, Sampler, Table, locate, open_table
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear, copy_matrix
from oddconv.kernels.cpu.simd.packing import COPY_WORK, pixels
from oddconv.kernels.cpu.simd.vector import load, load_part, splat_int, store, where
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.deform import DeformProblem

FIRST, END, LOW, HIGH, START = range(5)  # a band's outputs, its window's pixels, and the pixels of all windows before
COLUMNS = 5

_LOCATED = 256  # outputs at a time
_MEASURERS = 32  # tasks
_SUMMED = 128  # pixels in a task
_MOST_IMAGES, _SPARE_BYTES = 4, 16 << 20  # an image's windows may hold that many copies of it, and these bytes


class Blocks(NamedTuple):
    """The channels of each group are cut into blocks, and the taps into cuts. Each pair has its own windows."""

    groups: int
    channels: int  # in a group
    block: int
    blocks: int  # in a group
    cuts: int
    step: int  # between two pixels of a window


class Windows(NamedTuple):
    bands: Int64s  # [images, count, COLUMNS]
    count: int  # type: ignore[assignment]
    sums: Floats  # [cuts, groups, blocks, pixels, step]
    pixels: int  # in all windows


class _Measure(NamedTuple):
    sampler: Sampler
    offset_groups: int
    runs: int  # in an image
    reach: Int64s  # [images, runs, 2]


class _Located(NamedTuple):
    table: Table


def _measure(v: Variant, job: _Measure, index: int, scratch: _Located) -> None:
    s = job.sampler
    g = job.sampler.geometry
    t = scratch.table
    image, run = divmod(index, job.runs)
    begin = run * g.outputs // job.runs
    end = (run + 1) * g.outputs // job.runs
    none = splat_int(v, 2**31 - 1)
    low, high = none, splat_int(v, -1)
    for first in range(begin, end, _LOCATED):
        count = min(end - first, _LOCATED)
        open_table(v, g, t, first, count)
        for point in range(job.offset_groups * g.taps):
            locate(v, s, t, image, point // g.taps, point % g.taps, first, count)
            for corner in range(v.corners):
                cells = t.pixel + corner * t.step
                store(cells + count, splat_int(v, -1))
                for i in range(0, count, v.lanes):
                    pixel = load(v, cells + i)
                    low = where((pixel >= splat_int(v, 0)) & (pixel < low), pixel, low)
                    high = where(high < pixel, pixel, high)
    store(t.pixel, low)
    store(t.pixel + v.lanes, high)
    least, greatest = 2**31 - 1, -1
    for lane in range(v.lanes):
        least, greatest = min(least, t.pixel[lane]), max(greatest, t.pixel[v.lanes + lane])
    job.reach[2 * index], job.reach[2 * index + 1] = least, greatest + 1


def _table(outputs: int, low: Array, high: Array) -> Array:
    """The bands [images, bands, COLUMNS] for windows from `low` to `high`. An empty one has `low` above `high`."""
    edges = np.arange(low.shape[1] + 1) * outputs // low.shape[1]
    lengths = np.maximum(high - low, 0)
    starts = lengths.cumsum().reshape(low.shape) - lengths
    return np.stack(np.broadcast_arrays(edges[:-1], edges[1:], low, low + lengths, starts), -1).astype(np.int64)


def banding(
    call: Call[DeformProblem | AggregateProblem], v: Variant, g: Geometry, z: Blocks, most: int
) -> Callable[[Operands], Array]:
    """A function that gives a call's bands: `most` for each image, which is a power of two, or fewer."""
    p = call.problem
    outputs = math.prod(p.out_size)
    size = math.prod(p.size)
    if most == 1 or "x" not in call.wanted:
        whole = _table(outputs, np.zeros((p.batch, most), np.int64), np.full((p.batch, most), size))
        return lambda operands: whole
    program = Program(call, v)
    runs = max(most, _MEASURERS)
    job = _Measure(
        sampler=sampling.positions(program, g), offset_groups=p.offset_groups, runs=runs, reach=program.late("reach")
    )
    work = p.batch * outputs * g.taps * p.offset_groups * 128
    program.launch(
        _measure, v, job, tasks=p.batch * runs, work=work, scratch=_Located(sampling.table(v, _LOCATED + v.lanes))
    )
    allowed = p.batch * _MOST_IMAGES * size + _SPARE_BYTES // (z.cuts * z.groups * z.blocks * z.step * v.itemsize)

    def bands(operands: Operands) -> Array:
        program(operands, reach=(reach := np.empty((p.batch, runs, 2), np.int64)))
        count = most
        while True:
            joined = reach.reshape(p.batch, count, -1, 2)
            table = _table(outputs, joined[..., 0].min(2), joined[..., 1].max(2))
            if pixels_in(table) <= allowed:
                return table
            count //= 2

    return bands


def pixels_in(bands: Array) -> int:
    return int(bands[-1, -1, START] + bands[-1, -1, HIGH] - bands[-1, -1, LOW]) if len(bands) else 0


def late_windows(program: Program[DeformProblem | AggregateProblem]) -> Windows:
    """`Windows` whose fields each call passes by name: `bands`, `count`, `sums` and `pixels`."""
    return Windows._make(map(program.late, Windows._fields))


class _Add(NamedTuple):
    windows: Windows
    blocks: Blocks
    size: int
    out: Pixels


class _Sums(NamedTuple):
    sums: Floats  # [_SUMMED, block]


def _add(v: Variant, job: _Add, index: int, scratch: _Sums) -> None:
    w = job.windows
    z = job.blocks
    sums = scratch.sums
    index, block = divmod(index, z.groups * z.blocks)
    image, tile = divmod(index, -(-job.size // _SUMMED))
    first = tile * _SUMMED
    start = block % z.blocks * z.block
    count = min(job.size - first, _SUMMED)
    channels = min(z.block, z.channels - start)
    clear(v, sums, count * z.block)
    for part in range(w.count * z.cuts):
        band = w.bands + (image * w.count + part // z.cuts) * COLUMNS
        origin = (part % z.cuts * z.groups * z.blocks + block) * w.pixels + band[START] - band[LOW]
        for pixel in range(max(first, band[LOW]), min(first + count, band[HIGH])):
            source = w.sums + (origin + pixel) * z.step
            row = sums + (pixel - first) * z.block
            for j in range(0, channels, v.lanes):
                store(row + j, load(v, row + j) + load_part(v, source + j, channels - j))
    out = at(job.out, image, first, block // z.blocks * z.channels + start)
    if job.out.channel_step == 1:
        copy_matrix(v, sums, z.block, 1, out, job.out.pixel_step, count, channels)
    else:
        copy_matrix(v, sums, 1, z.block, out, job.out.channel_step, channels, count)


def add_windows(program: Program[DeformProblem | AggregateProblem], z: Blocks, out: View) -> None:
    """Record the launch that sums all windows into `out` [N, C, pixels], in either memory order."""
    batch, _, size = out.shape
    program.launch(
        _add,
        Variant(program.v.dtype, lanes=program.v.lanes),
        _Add(windows=late_windows(program), blocks=z, size=size, out=pixels(out)),
        tasks=batch * -(-size // _SUMMED) * z.groups * z.blocks,
        work=2 * math.prod(out.shape) * COPY_WORK,
        scratch=_Sums(sums=_SUMMED * z.block),
    )
