"""Depthwise transposed convolution with channels innermost, forward and backward.

x [N, H, W, C] and weights packed as [taps, channels] -> out [N, oH, oW, C * multiplier], in memory. Operands in the
other order are copied, and with a multiplier each channel of x is repeated first.

It is a gather: the lists of `links` give, for each output row and column, the inputs and taps that reach it.
A vector runs along the channels, and each output is stored once. Away from the borders, several places share
each load of the weights. Backward, a task owns a band of input rows;
one load of the output's gradient serves the input's gradient and the band's part of the weights'.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.dispatch.frame import ARRAYS
from oddconv.kernels.cpu.compiler.native import (
    Floats,
    Variant,
    address,
    prefetch_to_write,
    registers,
)
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Planned, Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.epilogue import finish_run, scale_and_shift
from oddconv.kernels.cpu.simd.matrix import clear
from oddconv.kernels.cpu.simd.packing import COPY_WORK, in_either_order, in_order, reorder
from oddconv.kernels.cpu.simd.sums import add_parts, sum_channels
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import (
    fma,
    load,
    load_part,
    splat,
    store,
    store_part,
)
from oddconv.kernels.cpu.transposed.links import Links, links
from oddconv.kernels.cpu.transposed.weights import channels_innermost
from oddconv.ops.images import ImageSpec
from oddconv.ops.transposed import TRANSPOSED, TransposedProblem

_AHEAD = 1024  # outputs between a store and the line that is asked for with it
_BANDS = 32  # parts of the weights' gradient
_SHORTEST_BAND = 32  # pixels
_TASK_SIZE = 8192  # outputs


class _Job(NamedTuple):
    rows: Links
    columns: Links
    source: Floats  # forward, x; backward, the output's gradient
    image_size: int
    weights: Floats  # [taps, padded channels]
    channels: int
    target: Floats  # forward, the output; backward, x's gradient or null
    band: int  # rows in a task
    all_rows: int
    bias: Floats = None  # these three are for the forward pass, and the rest for the backward pass
    residual: Floats = None
    relu: int = 0
    x: Floats = None
    weight_grad: Floats = None  # [bands, taps, padded channels]
    weights_size: int = 0


class _Place(NamedTuple):
    source: Floats  # at this image
    partial: Floats
    y: int
    x: int
    cell: int  # of the target


@inline
def _gather(v: Variant, job: _Job, at: _Place, c: int, repeats: int, vectors: int, left: int) -> None:
    """Compute `vectors` vectors of channels at `repeats` output pixels.

    `repeats` and `vectors` are constants once this is inlined, and so is `left` for all but the last channels.
    """
    sums = registers(splat(v, 0))
    columns = job.columns
    for u in range(vectors):
        for r in range(repeats):
            sums[r * vectors + u] = load_part(v, job.bias + (c + u * v.lanes), left)
    for i in range(job.rows.starts[at.y], job.rows.starts[at.y + 1]):
        row = at.source + (job.rows.others[i] + c)
        row_weights = job.weights + (job.rows.taps[i] + c)
        for j in range(columns.starts[at.x], columns.starts[at.x + 1]):
            pixel = row + columns.others[j]
            weights = row_weights + columns.taps[j]
            for u in range(vectors):
                weight = load(v, weights + u * v.lanes)
                for r in range(repeats):
                    value = load_part(v, pixel + (r * columns.shift + u * v.lanes), left)
                    sums[r * vectors + u] = fma(value, weight, sums[r * vectors + u])
    for r in range(repeats):
        for u in range(vectors):
            cell = at.cell + r * columns.period * job.channels + c + u * v.lanes
            store_part(v, job.target + cell, sums[r * vectors + u], left)
            if u * v.lanes % v.line == 0:
                prefetch_to_write(job.target + (cell + _AHEAD))


@inline
def _collect(v: Variant, job: _Job, at: _Place, c: int, repeats: int, vectors: int, left: int) -> None:
    sums = registers(splat(v, 0))
    inputs = registers(splat(v, 0))
    columns = job.columns
    first = at.cell + c
    for r in range(repeats):
        for u in range(vectors):
            sums[r * vectors + u] = splat(v, 0)
            if v.weighs:
                inputs[r * vectors + u] = load_part(v, job.x + (first + r * job.channels + u * v.lanes), left)
    for i in range(job.rows.starts[at.y], job.rows.starts[at.y + 1]):
        for j in range(columns.starts[at.x], columns.starts[at.x + 1]):
            pixel = at.source + (job.rows.others[i] + columns.others[j] + c)
            tap = job.rows.taps[i] + columns.taps[j]
            for u in range(vectors):
                weight = load(v, job.weights + (tap + c + u * v.lanes))
                product = splat(v, 0)
                for r in range(repeats):
                    value = load_part(v, pixel + (r * columns.shift + u * v.lanes), left)
                    sums[r * vectors + u] = fma(value, weight, sums[r * vectors + u])
                    if v.weighs:
                        product = fma(value, inputs[r * vectors + u], product)
                if v.weighs:
                    partial = at.partial + (tap + c + u * v.lanes)
                    store(partial, load(v, partial) + product)
    if address(job.target):
        for r in range(repeats):
            for u in range(vectors):
                store_part(v, job.target + (first + r * job.channels + u * v.lanes), sums[r * vectors + u], left)


def _sweep(block: Callable[..., None]) -> Callable[..., None]:
    """A function that runs `block` over a band of rows: on `v.rows` places of one phase at a time, where it can."""

    @inline
    def all_channels(v: Variant, job: _Job, at: _Place, repeats: int) -> None:
        c = 0
        while c + v.width <= job.channels:
            block(v, job, at, c, repeats, v.vectors, v.lanes)
            c += v.width
        while c < job.channels:
            block(v, job, at, c, repeats, 1, job.channels - c)
            c += v.lanes

    @inline
    def sweep(v: Variant, job: _Job, band: int, partial: Floats) -> None:
        columns = job.columns
        run = v.rows * job.columns.period
        for row in range(band * job.band, min((band + 1) * job.band, job.all_rows)):
            image, y = divmod(row, job.rows.places)
            source = job.source + image * job.image_size
            x = 0
            while x < columns.places:
                if x >= columns.begin and x + run <= columns.end:
                    for phase in range(x, x + columns.period):
                        cell = (row * columns.places + phase) * job.channels
                        all_channels(v, job, _Place(source, partial, y, phase, cell), v.rows)
                    x += run
                else:
                    all_channels(v, job, _Place(source, partial, y, x, (row * columns.places + x) * job.channels), 1)
                    x += 1

    return sweep


_gather_band = _sweep(_gather)
_collect_band = _sweep(_collect)


def _forward(v: Variant, job: _Job, index: int) -> None:
    _gather_band(v, job, index, job.weight_grad)
    first = index * job.band
    row_size = job.columns.places * job.channels
    finish_run(v, job.target, job.residual, first * row_size, min(job.band, job.all_rows - first) * row_size, job.relu)


def _backward(v: Variant, job: _Job, index: int) -> None:
    partial = job.weight_grad + index * job.weights_size
    clear(v, partial, job.weights_size if v.weighs else 0)
    _collect_band(v, job, index, partial)


def _variant(spec: ImageSpec, places: int, vectors: int) -> Variant:
    """So many places by `vectors` registers of channels, or as many as there are."""
    p = spec.layer
    filled = p.channels * p.multiplier // plain(host(), p.dtype).lanes
    return plain(host(), p.dtype, rows=places, vectors=max(min(vectors, filled), 1))


def _image(program: Program[TransposedProblem]) -> View:
    """x, channels-last, with each channel once for each of its outputs."""
    multiplier = program.call.problem.multiplier
    x = in_order(program, "x", channels_last=True, halves=True)
    if multiplier == 1:
        return x
    copies = View(x.start, (1, multiplier, math.prod(x.shape)), (0, 0, 1), x.dtype)
    repeated = program.temporary(copies.shape, channels_last=True)
    reorder(program, copies, repeated)
    return repeated


class Gather(Planned[TransposedProblem]):
    name = "channels_last"

    def __init__(self, spec: ImageSpec, target: None) -> None:
        self._v = _variant(spec, min(host().registers // 4 - 1, 4), 4)

    def record(self, call: Call[TransposedProblem]) -> Program[TransposedProblem]:
        p = call.problem
        v = self._v
        program = Program(call, self._v)
        channels = p.out_shape[1]
        scale, shift = scale_and_shift(program)
        weights = channels_innermost(program, scale)
        out = sums = program.output("out", p.out_shape, p.channels_last, halves=True)
        if not p.channels_last:
            sums = program.temporary(out.shape, channels_last=True)
        rows, columns = links(program.plan, p, weights.shape[1], backward=False)
        job = _Job(
            rows=rows,
            columns=columns,
            source=_image(program),
            image_size=math.prod(p.size) * channels,
            weights=weights,
            channels=channels,
            target=sums,
            band=-(-_TASK_SIZE // (p.out_size[1] * channels)),
            all_rows=p.batch * p.out_size[0],
            bias=np.zeros(channels, v.dtype) if shift is None else shift,
            residual=in_order(program, "residual", channels_last=True) if "residual" in call.layouts else None,
            relu=p.relu,
        )
        work = 2 * p.work + math.prod(out.shape) * COPY_WORK
        program.launch(_forward, v, job, tasks=-(-job.all_rows // job.band), work=work)
        if sums is not out:
            reorder(program, sums, out)
        return program


class GatherGrad(Bound[TransposedProblem]):
    name = "channels_last"

    def __init__(self, spec: ImageSpec, target: None) -> None:
        self._v = _variant(spec, 4, host().registers // 16)

    def _record(self, program: Program[TransposedProblem]) -> None:
        """The gradient of x is that of the repeated x."""
        p = program.call.problem
        wanted = program.call.wanted
        v = self._v._replace(weighs=int("weight" in wanted))
        channels = p.out_shape[1]
        weights = channels_innermost(program, None)
        x_grad = None
        all_rows = p.batch * p.size[0]
        if "x" in wanted:
            x_grad = program.output("x", (p.batch, channels, *p.size), p.channels_last, halves=p.multiplier == 1)
        sums = program.temporary(x_grad.shape, channels_last=True) if x_grad and not p.channels_last else x_grad
        band = max(all_rows // _BANDS, -(-_SHORTEST_BAND // p.size[1]))
        parts = program.temporary((max(-(-all_rows // band), 1) * v.weighs, *weights.shape))
        rows, columns = links(program.plan, p, weights.shape[1], backward=True)
        job = _Job(
            rows=rows,
            columns=columns,
            source=in_order(program, "grad", channels_last=True, halves=True),
            image_size=math.prod(p.out_size) * channels,
            weights=weights,
            channels=channels,
            target=sums,
            band=band,
            all_rows=all_rows,
            x=_image(program),
            weight_grad=parts,
            weights_size=math.prod(weights.shape),
        )
        bands = -(-all_rows // band)
        program.launch(_backward, v, job, tasks=bands, work=4 * p.work + math.prod(p.out_shape) * COPY_WORK)
        if x_grad is not None and sums is not None and sums is not x_grad:
            reorder(program, sums, x_grad)
        if v.weighs:
            add_parts(program, parts, parts, bands)
            by_tap = View(parts.start, (1, channels, p.window.taps), (0, 1, weights.shape[1]), v.dtype)
            out = program.output("weight", program.call.layouts["weight"].shape)
            reorder(program, by_tap, View.dense(out.start, by_tap.shape, v.dtype))

    def reshape(self, call: Call[TransposedProblem]) -> Run:
        p = call.problem
        program = Program(call, self._v)
        if "bias" in call.wanted:
            sum_channels(program, in_either_order(program, "grad"))
        if not call.wanted - {"bias"}:
            return program
        self._record(program)

        def run(operands: Operands) -> dict[str, Array]:
            grads = program(operands)
            if "x" in grads and p.multiplier > 1:
                copies = grads["x"].reshape(p.batch, p.channels, p.multiplier, *p.size)
                grads["x"] = ARRAYS.dense(copies.sum(2), p.dtype, p.channels_last)
            return grads

        return run


serve(TRANSPOSED, Gather)
serve(TRANSPOSED.gradient, GatherGrad)
