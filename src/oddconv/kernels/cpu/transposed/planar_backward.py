"""Depthwise transposed convolution in NCHW order, backward.

grad [N, C * multiplier, oH, oW], x [N, C, H, W] and the weight -> the gradient of x, and partial sums [N, bands, C *
multiplier, taps] that are added into the weight's.

A task owns a band of rows of some input planes. It deals the rows of the output's gradient that they reach into a
buffer, column phase by column phase, with a margin of zeros. There each tap is one offset, and one load serves the
input's gradient and the band's part of the weights'.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.dispatch.binding import Bound, Call, Run, serve
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant, address, registers
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.simd.matrix import clear
from oddconv.kernels.cpu.simd.packing import COPY_WORK, in_either_order, in_order
from oddconv.kernels.cpu.simd.sums import add_parts, sum_channels
from oddconv.kernels.cpu.simd.tile import plain, round_up
from oddconv.kernels.cpu.simd.vector import (
    deinterleave,
    first_lanes,
    fma,
    load,
    load_part,
    splat,
    store,
    store_part,
    total,
    where,
)
from oddconv.kernels.cpu.transposed.planar import Phased, bunch_size
from oddconv.kernels.cpu.transposed.weights import by_channel
from oddconv.ops.images import ImageSpec
from oddconv.ops.transposed import TRANSPOSED, TransposedProblem


class _Tiling(NamedTuple):
    """The buffer is [rows, v.phases, step]. Input (y, x) of a band reads `offsets[tap] + y * row_step + x`."""

    offsets: Int64s  # [live]
    taps: Int64s  # [live]: those that link some input to some output
    live: int
    tap_count: int
    stride: int
    height: int
    width: int
    out_height: int
    out_width: int
    planes: int  # of the input
    channels: int
    multiplier: int
    band: int  # input rows
    bands: int
    bunch: int  # planes in a task
    top: int  # the gradient's row in the buffer's first, for the first band
    margin: int  # zeros before each phase of a row
    rows: int  # of the buffer. As many rows of zeros follow, for the rows past the band's end to read
    step: int
    row_step: int


class _Job(NamedTuple):
    tiling: _Tiling
    grad: Floats
    x: Floats
    weight: Floats
    x_grad: Floats  # each is null unless it is wanted
    weight_grad: Floats  # [images, bands, output channels, taps]


class _Scratch(NamedTuple):
    buffer: Floats
    products: Floats  # [live, v.lanes]


@inline
def _deal(v: Variant, row: Floats, count: int, target: Floats, step: int) -> None:
    vectors = registers(splat(v, 0))
    run = v.phases * v.lanes
    for column in range(0, count, run):
        if column + run <= count:
            for i in range(v.phases):
                vectors[i] = load(v, row + (column + i * v.lanes))
        else:
            for i in range(v.phases):
                vectors[i] = load_part(v, row + (column + i * v.lanes), count - column - i * v.lanes)
        deinterleave(v, vectors)
        for i in range(v.phases):
            store(target + i * step, vectors[i])
        target += v.lanes


@inline
def _block(
    v: Variant, job: _Job, s: _Scratch, weight: Floats, place: int, cell: int, rows: int, left: int, sums: Floats
) -> None:
    """The gradient of `v.rows` vectors of inputs, of which `rows` exist, each with `left` lanes or all."""
    z = job.tiling
    zero = splat(v, 0)
    inside = first_lanes(v, left)
    inputs = registers(zero)
    sources = registers(s.buffer)
    for r in range(v.rows):
        sums[r], sources[r] = zero, s.buffer + (place + r * z.row_step if r < rows else z.rows * v.phases * z.step)
    if not address(job.weight_grad):
        for i in range(z.live):
            factor = splat(v, weight[z.taps[i]])
            offset = z.offsets[i]
            for r in range(v.rows):
                sums[r] = fma(load(v, sources[r] + offset), factor, sums[r])
        return
    for r in range(v.rows):
        inputs[r] = load_part(v, job.x + (cell + r * z.width), left) if r < rows else zero
    for i in range(z.live):
        factor = splat(v, weight[z.taps[i]])
        offset = z.offsets[i]
        even = load(v, s.products + i * v.lanes)
        odd = zero
        for r in range(v.rows):
            value = where(inside, load(v, sources[r] + offset), zero)  # zero times infinity is no zero
            sums[r] = fma(value, factor, sums[r])
            even, odd = odd, fma(value, inputs[r], even)
        store(s.products + i * v.lanes, even + odd)


@inline
def _band(v: Variant, job: _Job, s: _Scratch, weight: Floats, first: int, height: int, adds: bool) -> None:
    """`first` is the band's first input. With `adds`, another output channel has written its gradient before."""
    z = job.tiling
    sums = registers(splat(v, 0))
    for y in range(0, height, v.rows):
        for x in range(0, z.width, v.lanes):
            cell = first + y * z.width + x
            left = z.width - x
            _block(v, job, s, weight, y * z.row_step + x, cell, height - y, left, sums)
            for r in range(v.rows):
                if r < height - y and address(job.x_grad):
                    target = job.x_grad + (cell + r * z.width)
                    store_part(v, target, sums[r] + load_part(v, target, left) if adds else sums[r], left)


def _backward(v: Variant, job: _Job, index: int, s: _Scratch) -> None:
    z = job.tiling
    bunch, band = divmod(index, z.bands)
    top = band * z.band * z.stride + z.top
    height = min(z.band, z.height - band * z.band)
    clear(v, s.buffer, (2 * z.rows - (z.band - 1) * z.stride) * v.phases * z.step)
    for plane in range(bunch * z.bunch * z.multiplier, min((bunch + 1) * z.bunch, z.planes) * z.multiplier):
        image, channel = divmod(plane, z.channels * z.multiplier)
        for y in range(max(top, 0), min(top + z.rows, z.out_height)):
            row = job.grad + (plane * z.out_height + y) * z.out_width
            _deal(v, row, z.out_width, s.buffer + ((y - top) * v.phases * z.step + z.margin), z.step)
        clear(v, s.products, z.live * v.lanes)
        first = (plane // z.multiplier * z.height + band * z.band) * z.width
        _band(v, job, s, job.weight + channel * z.tap_count, first, height, plane % z.multiplier > 0)
        if address(job.weight_grad):
            part = job.weight_grad + ((image * z.bands + band) * z.channels * z.multiplier + channel) * z.tap_count
            for tap in range(z.tap_count if z.live < z.tap_count else 0):
                part[tap] = 0
            for i in range(z.live):
                part[z.taps[i]] = total(load(v, s.products + i * v.lanes))


def _reaches(p: TransposedProblem, axis: int) -> dict[int, int]:
    """For each tap of an axis that lands inside the output, where it lays the first input."""
    w = p.window
    places = enumerate(range(-w.pad_begin[axis], w.span[axis] - w.pad_begin[axis], w.dilation[axis]))
    return {tap: place for tap, place in places if -(p.size[axis] - 1) * w.stride[axis] <= place < p.out_size[axis]}


def _layout(p: TransposedProblem, v: Variant) -> _Tiling:
    height, width = p.size
    stride = p.window.stride[0]
    down = _reaches(p, 0)
    across = _reaches(p, 1)
    top, bottom = min(down.values(), default=0), max(down.values(), default=0)
    shifts = [0, *(place // v.phases for place in across.values())]
    margin = round_up(-min(shifts), v.lanes)
    step = margin + round_up(max(round_up(width, v.lanes) + max(shifts), -(-p.out_size[1] // v.phases)), v.lanes)
    row_step = stride * v.phases * step
    fitting = max(host().l1_bytes // (row_step * v.itemsize), 2 * (bottom - top) // stride, 1)
    band = min(round_up(-(-height // -(-height // fitting)), v.rows), height)
    links = [
        (((y - top) * v.phases + x % v.phases) * step + margin + x // v.phases, i * p.window.kernel[1] + j)
        for i, y in down.items()
        for j, x in across.items()
    ]
    offsets, taps = np.array(links, np.int64).reshape(-1, 2).T.copy()
    bands = -(-height // band)
    return _Tiling(
        offsets=offsets,
        taps=taps,
        live=len(links),
        tap_count=p.window.taps,
        stride=stride,
        height=height,
        width=width,
        out_height=p.out_size[0],
        out_width=p.out_size[1],
        planes=p.batch * p.channels,
        channels=p.channels,
        multiplier=p.multiplier,
        band=band,
        bands=bands,
        bunch=bunch_size(p.batch * p.channels, bands, p.multiplier * band * stride * p.out_size[1]),
        top=top,
        margin=margin,
        rows=(band - 1) * stride + bottom - top + 1,
        step=step,
        row_step=row_step,
    )


class PhasedGrad(Bound[TransposedProblem]):
    name = "phased"
    score = staticmethod(Phased.score)

    def __init__(self, spec: ImageSpec, target: None) -> None:
        self._v = plain(host(), spec.layer.dtype, phases=spec.layer.window.stride[1], rows=host().registers // 4)

    def reshape(self, call: Call[TransposedProblem]) -> Run:
        p = call.problem
        v = self._v
        program = Program(call, self._v)
        wanted = call.wanted
        if "bias" in wanted:
            sum_channels(program, in_either_order(program, "grad"))
        if not wanted - {"bias"}:
            return program
        z = _layout(p, v)
        x_shape = call.layouts["x"].shape
        weight_shape = call.layouts["weight"].shape
        parts = program.temporary((p.batch * z.bands, *weight_shape)) if "weight" in wanted else None
        job = _Job(
            tiling=z,
            grad=in_order(program, "grad", channels_last=False, halves=True),
            x=in_order(program, "x", channels_last=False, halves=True) if "weight" in wanted else None,
            weight=by_channel(program, None),
            x_grad=program.output("x", x_shape, halves=True, rewritten=p.multiplier > 1) if "x" in wanted else None,
            weight_grad=parts,
        )
        program.launch(
            _backward,
            v,
            job,
            tasks=-(-z.planes // z.bunch) * z.bands,
            work=4 * p.work + math.prod(p.out_shape) * COPY_WORK,
            scratch=_Scratch(buffer=2 * z.rows * v.phases * z.step, products=z.live * v.lanes),
        )
        if parts is not None:
            add_parts(program, parts, program.output("weight", weight_shape))
        return program


serve(TRANSPOSED.gradient, PhasedGrad)
