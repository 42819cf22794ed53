"""Deformable convolution of an image that is mostly zeros: multiply first, and then sample.

Blending four pixels would fill the zeros in. But the layer is linear, so a tap's result is also a sample of the
*image* times that tap's weights, and that product can skip them.

    x [pixels, C] -> `_multiply` -> products [taps, pixels, block] -> `_blend` -> sums [outputs, block] -> out

A *round* does this for one image, one block of output channels and as many taps as fit the cache. Taps are added in
order, so the rounds change no bit. The rounding differs from that of `forward`, but which of them runs depends on
the operands alone.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.base.sizes import least, most
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant, address, int64s_at, registers
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.deform import sampling
from oddconv.kernels.cpu.deform.sampling import Sampler, Table, corner_row, locate, open_table
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.epilogue import Epilogue, store_sums
from oddconv.kernels.cpu.simd.marks import SLICE, marks_if_sparse
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear
from oddconv.kernels.cpu.simd.nonzero import AHEAD, Marked, multiply_nonzero, skipping
from oddconv.kernels.cpu.simd.tile import Panels, plain
from oddconv.kernels.cpu.simd.vector import fma, load, splat, store
from oddconv.ops.deform import DeformProblem

_ROUND_BYTES = 2 << 20  # of products, if one tap's fit
_MOST_BYTES = 32 << 20  # of one tap's products. A larger image is left to `forward`, whose memory does not grow.
_LONGEST = 128  # pixels in a task
_SHORTEST = 16
_TASKS_PER_THREAD = 2
_MARGIN = 0.8  # of the break-even, for the products' way through memory


class _Round(NamedTuple):
    image: int
    first_tap: int
    taps: int
    pixels: int
    products: Floats


class _Multiply(NamedTuple):
    round: _Round
    x: Pixels
    marks: Int64s
    depth: int
    weights: Floats  # of the block
    panel_step: int
    tile: int


class _Lists(NamedTuple):
    rows: Int64s
    marks: Int64s


def _multiply(v: Variant, job: _Multiply, index: int, lists: _Lists) -> None:
    r = job.round
    tile, tap = divmod(index, r.taps)
    first = tile * job.tile
    count = min(job.tile, r.pixels - first)
    marks = job.marks + (r.image * r.pixels + first) * -(-job.depth // SLICE)
    for i in range(count + AHEAD):
        lists.rows[i] = address(at(job.x, r.image, first + i, 0))
        lists.marks[i] = address(marks + i * -(-job.depth // SLICE))
    weights = Panels(job.weights + (r.first_tap + tap) * job.depth * v.width, v.width, job.panel_step, v.skips)
    products = r.products + (tap * r.pixels + first) * v.skips * v.width
    multiply_nonzero(v, Marked(job.x.data, lists.rows, lists.marks, count, job.depth), weights, int64s_at(0), products)


class _Blend(NamedTuple):
    round: _Round
    sampler: Sampler  # of the products
    tile: int
    sums: Floats
    epilogue: Epilogue
    column: int
    columns: int


class _Scratch(NamedTuple):
    table: Table


@inline
def _add_samples(v: Variant, s: Sampler, t: Table, plane: Floats, count: int, sums: Floats) -> None:
    rows = registers(plane)
    weights = registers(splat(v, 0))
    for i in range(count):
        for corner in range(v.corners):
            rows[corner] = corner_row(s, t, corner, i, plane)
            weights[corner] = splat(v, t.weight[corner * t.step + i])
        for j in range(0, v.width, v.lanes):
            value = load(v, sums + (i * v.width + j))
            for corner in range(v.corners):
                value = fma(weights[corner], load(v, rows[corner] + j), value)
            store(sums + (i * v.width + j), value)


def _blend(v: Variant, job: _Blend, index: int, scratch: _Scratch) -> None:
    r = job.round
    s = job.sampler
    block = s.image.pixel_step
    first = index * job.tile
    count = min(job.tile, s.geometry.outputs - first)
    sums = job.sums + first * block
    open_table(v, s.geometry, scratch.table, first, count)
    clear(v, sums, 0 if r.first_tap else count * block)
    for tap in range(r.taps):
        locate(v, s, scratch.table, r.image, 0, r.first_tap + tap, first, count)
        _add_samples(v, s, scratch.table, r.products + tap * r.pixels * block, count, sums)
    if r.first_tap + r.taps == s.geometry.taps:
        store_sums(v, job.epilogue, (r.image, first, job.column), sums, block, count, job.columns)


def _tile(pixels: int, wanted: int) -> int:
    """The pixels in a task, for even tasks that are as many as `wanted`. No sum depends on it."""
    return most(-(-pixels // most(-(-pixels // _LONGEST), wanted)), _SHORTEST)


def record(program: Program[DeformProblem], sampler: Sampler, weights: View, epilogue: Epilogue) -> int:
    """Record the survey of x and, if that finds enough zeros, the layer. Returns whether the call got its result here.

    `weights` is packed as for `forward`.
    """
    p = program.call.problem
    plan = program.plan
    _, panels, taps, depth, width = weights.shape
    v, break_even = skipping(program.v._replace(row_lanes=0), panels, depth, host())
    if p.groups > 1 or p.offset_groups > 1 or break_even <= 0:
        return 0
    block = v.skips * width
    pixels = math.prod(p.size)
    outputs = math.prod(p.out_size)
    tap_bytes = pixels * block * v.itemsize
    suits = (tap_bytes <= _MOST_BYTES) & (pixels <= outputs * 5 // 4)
    if suits == 0:
        return 0
    work = suits * pixels * taps * depth * block
    marks, skips = marks_if_sparse(
        program, sampler.image, (p.batch, pixels, 1, depth), weights, break_even * _MARGIN, work
    )
    with plan.when(skips):
        rounds = -(-taps // most(_ROUND_BYTES // tap_bytes, 1))
        together = -(-taps // rounds)
        products = program.temporary((together, pixels, block))
        sums = program.temporary((outputs, block))
        wanted = _TASKS_PER_THREAD * program.call.team.size
        tile = _tile(pixels, -(-wanted // together))
        out_tile = _tile(outputs, wanted)
        of_products = sampler._replace(
            geometry=sampler.geometry._replace(zeros=np.zeros(block, v.dtype)), image=Pixels(products, 0, block, 1)
        )
        with plan.repeat(p.batch) as image, plan.repeat(panels // v.skips) as part, plan.repeat(rounds) as number:
            r = _Round(image, number * together, least(together, taps - number * together), pixels, products)
            own = weights.part(1, part * v.skips, v.skips)
            plan.launch(
                _multiply,
                v._replace(rank=0),
                _Multiply(r, sampler.image, marks, depth, own, weights.steps[1], tile),
                tasks=-(-pixels // tile) * r.taps,
                work=pixels * r.taps * depth * block // 2,
                scratch=_Lists(rows=_LONGEST + AHEAD, marks=_LONGEST + AHEAD),
            )
            columns = least(block, p.out_channels - part * block)
            plan.launch(
                _blend,
                plain(host(), v.dtype, rank=v.rank, vectors=block // v.lanes),
                _Blend(r, of_products, out_tile, sums, epilogue, part * block, columns),
                tasks=-(-outputs // out_tile),
                work=outputs * r.taps * block * 16,
                scratch=_Scratch(sampling.table(v, _LONGEST)),
            )
    return skips
