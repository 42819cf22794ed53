"""Depthwise transposed convolution with channels innermost, forward and backward.

It is a gather: lists made ahead give, for each output row and column, the inputs and taps that reach it.
A vector runs along the channels, and each output is stored once. Away from the borders, several places share
each load of the weights. Backward, a task owns a band of input rows;
one load of the output's gradient serves the input's gradient and the band's part of the weights'.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from oddconv.dispatch.kernel import Constants, Kernel
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.buffers import aligned, zeros
from oddconv.kernels.cpu.arrays import COPY_WORK, channel_sums, in_order, new_image
from oddconv.kernels.cpu.compiler import inline
from oddconv.kernels.cpu.machine import host
from oddconv.kernels.cpu.matrix import clear, finish_run
from oddconv.kernels.cpu.native import Floats, Int64s, Variant, address, registers
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import plain, round_up
from oddconv.kernels.cpu.vector import fma, load, load_part, splat, store, store_part
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.transposed import TransposedProblem

_BANDS = 32  # parts of the weights' gradient
_TASK_SIZE = 8192  # outputs


class _Links(NamedTuple):
    """Along one axis: for each place, its links to the other side. Offsets are in elements.

    From `begin` to `end`, a place has the links of the place one `period` back, moved on by `shift`.
    """

    starts: Int64s  # [places + 1]
    others: Int64s
    taps: Int64s
    places: int
    begin: int
    end: int
    period: int
    shift: int


class _Job(NamedTuple):
    rows: _Links
    columns: _Links
    source: Floats  # forward, x; backward, the output's gradient
    image_size: int
    weights: Floats  # [taps, padded channels]
    bias: Floats
    channels: int
    residual: Floats
    relu: int
    target: Floats  # forward, the output; backward, x's gradient or null
    x: Floats  # the rest is for the backward pass
    weight_grad: Floats  # [bands, taps, padded channels]
    weights_size: int
    band: int  # rows in a task
    all_rows: int


class _Place(NamedTuple):
    source: Floats  # at this image
    partial: Floats
    y: int
    x: int
    cell: int  # of the target


@inline
def _gather(v: Variant, job: _Job, at: _Place, c: int, repeats: int, vectors: int, left: int) -> None:
    """`repeats` and `vectors` are constants once this is inlined, and so is `left` for all but the last channels."""
    sums, columns = registers(splat(v, 0)), job.columns
    for u in range(vectors):
        for r in range(repeats):
            sums[r * vectors + u] = load(v, job.bias + (c + u * v.lanes))
    for i in range(job.rows.starts[at.y], job.rows.starts[at.y + 1]):
        row, row_weights = at.source + (job.rows.others[i] + c), job.weights + (job.rows.taps[i] + c)
        for j in range(columns.starts[at.x], columns.starts[at.x + 1]):
            pixel, weights = row + columns.others[j], row_weights + columns.taps[j]
            for u in range(vectors):
                weight = load(v, weights + u * v.lanes)
                for r in range(repeats):
                    value = load_part(v, pixel + (r * columns.shift + u * v.lanes), left)
                    sums[r * vectors + u] = fma(value, weight, sums[r * vectors + u])
    for r in range(repeats):
        for u in range(vectors):
            cell = at.cell + r * columns.period * job.channels + c + u * v.lanes
            store_part(v, job.target + cell, sums[r * vectors + u], left)


@inline
def _collect(v: Variant, job: _Job, at: _Place, c: int, repeats: int, vectors: int, left: int) -> None:
    sums, inputs, columns, first = registers(splat(v, 0)), registers(splat(v, 0)), job.columns, at.cell + c
    for r in range(repeats):
        for u in range(vectors):
            sums[r * vectors + u] = splat(v, 0)
            inputs[r * vectors + u] = load_part(v, job.x + (first + r * job.channels + u * v.lanes), left)
    for i in range(job.rows.starts[at.y], job.rows.starts[at.y + 1]):
        for j in range(columns.starts[at.x], columns.starts[at.x + 1]):
            pixel, tap = at.source + (job.rows.others[i] + columns.others[j] + c), job.rows.taps[i] + columns.taps[j]
            for u in range(vectors):
                weight, product = load(v, job.weights + (tap + c + u * v.lanes)), splat(v, 0)
                for r in range(repeats):
                    value = load_part(v, pixel + (r * columns.shift + u * v.lanes), left)
                    sums[r * vectors + u] = fma(value, weight, sums[r * vectors + u])
                    product = fma(value, inputs[r * vectors + u], product)
                store(at.partial + (tap + c + u * v.lanes), load(v, at.partial + (tap + c + u * v.lanes)) + product)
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
        columns, run = job.columns, v.rows * job.columns.period
        for row in range(band * job.band, min((band + 1) * job.band, job.all_rows)):
            image, y = divmod(row, job.rows.places)
            source, x = job.source + image * job.image_size, 0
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


_gather_band, _collect_band = _sweep(_gather), _sweep(_collect)


def _forward(v: Variant, job: _Job, index: int, scratch: int) -> None:
    _gather_band(v, job, index, job.weight_grad)
    first, row_size = index * job.band, job.columns.places * job.channels
    finish_run(v, job.target, job.residual, first * row_size, min(job.band, job.all_rows - first) * row_size, job.relu)


def _backward(v: Variant, job: _Job, index: int, scratch: int) -> None:
    partial = job.weight_grad + index * job.weights_size
    clear(v, partial, job.weights_size)
    _collect_band(v, job, index, partial)


def _variant(p: TransposedProblem, vectors: int) -> Variant:
    """Four places by `vectors` registers of channels, or as many as there are."""
    v = plain(host(), p.dtype)
    return plain(host(), p.dtype, rows=4, vectors=max(min(vectors, p.out_shape[1] // v.lanes), 1))


@functools.lru_cache(256)
def _links(p: TransposedProblem, padded: int, backward: bool) -> tuple[_Links, _Links]:
    w, channels = p.window, p.channels * p.multiplier
    own, other = (p.size, p.out_size) if backward else (p.out_size, p.size)

    def along(axis: int, step: int, tap_step: int) -> _Links:
        stride, pad, reach = w.stride[axis], w.pad_begin[axis], w.span[axis] - 1
        inputs, taps = np.indices((p.size[axis], w.kernel[axis]), np.int64).reshape(2, -1)
        outputs = inputs * stride - pad + taps * w.dilation[axis]
        places, others = (inputs, outputs) if backward else (outputs, inputs)
        kept = np.flatnonzero((outputs >= 0) & (outputs < p.out_size[axis]))
        kept = kept[places[kept].argsort(kind="stable")]
        starts = places[kept].searchsorted(np.arange(own[axis] + 1)).astype(np.int64)
        if backward:  # the places none of whose taps falls outside the other side
            begin, end, period, shift = -(-pad // stride), -((reach - pad - other[axis]) // stride), 1, stride * step
        else:
            begin, end, period, shift = reach - pad - stride + 1, other[axis] * stride - pad, stride, step
        end = min(end, own[axis])
        return _Links(starts, others[kept] * step, taps[kept] * tap_step, own[axis], begin, end, period, shift)

    return along(0, other[1] * channels, w.kernel[1] * padded), along(1, channels, padded)


def _by_tap(v: Variant, weight: Array) -> Array:
    """[taps, channels to a whole number of vectors]."""
    channels, taps = weight.shape[0] * weight.shape[1], weight.shape[2] * weight.shape[3]
    table = zeros((taps, round_up(channels, v.lanes)), v.dtype)
    table[:, :channels] = weight.reshape(channels, taps).T
    return table


def _repeated(v: Variant, p: TransposedProblem, x: Array) -> Any:
    """Channels-last, with each channel once for each of its outputs."""
    x = in_order(v, x, channels_last=True).transpose(0, 2, 3, 1)
    return x if p.multiplier == 1 else x.repeat(p.multiplier, 3)


class Gather(Kernel):
    name = "channels_last"

    def prepare(self, problem: TransposedProblem, constants: Constants) -> Any:
        v = _variant(problem, host().registers // 8)
        return v, constants.derived(
            (self, v), lambda: _by_tap(v, constants["weight"])
        ) if "weight" in constants else None

    def run(
        self,
        p: TransposedProblem,
        state: Any,
        /,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        (v, weights), channels = state, p.out_shape[1]
        weights = _by_tap(v, weight) if weights is None else weights
        out, shift = new_image(v, p.out_shape, channels_last=True), np.zeros(weights.shape[1], v.dtype)
        if bias is not None:
            shift[:channels] = bias
        rows, band = p.batch * p.out_size[0], -(-_TASK_SIZE // (p.out_size[1] * channels))
        added = None if residual is None else in_order(v, residual, channels_last=True)
        job = _Job(
            *_links(p, weights.shape[1], False), _repeated(v, p, x), p.size[0] * p.size[1] * channels,
            weights, shift, channels, added, p.relu, out, None, None, 0, band, rows,
        )  # fmt: skip
        launch(_forward, v, job, -(-rows // band), 2 * p.work + out.size * COPY_WORK)
        return in_order(v, out, p.channels_last).astype(p.dtype, copy=False)


class GatherGrad(Kernel):
    name = "channels_last"

    def run(
        self, p: TransposedProblem, state: None, /, wrt: frozenset[str], grad: Array, x: Array, weight: Array
    ) -> dict[str, Array]:
        v, channels = _variant(p, host().registers // 16), p.out_shape[1]
        grads = {"bias": channel_sums(v, grad)} if "bias" in wrt else {}
        if wrt <= {"bias"}:
            return grads
        weights, rows = _by_tap(v, weight), p.batch * p.size[0]
        band = max(-(-rows // _BANDS), -(-128 // p.size[1]))
        bands = -(-rows // band)
        x_grad = new_image(v, (p.batch, channels, *p.size), channels_last=True) if "x" in wrt else None
        partial = aligned((bands, *weights.shape), v.dtype)
        job = _Job(
            *_links(p, weights.shape[1], True), in_order(v, grad, channels_last=True),
            p.out_size[0] * p.out_size[1] * channels, weights, None, channels, None, False, x_grad,
            _repeated(v, p, x), partial, weights.size, band, rows,
        )  # fmt: skip
        launch(_backward, v, job, bands, 4 * p.work + grad.size * COPY_WORK)
        if x_grad is not None:
            if p.multiplier > 1:
                x_grad = x_grad.reshape(p.batch, p.channels, p.multiplier, *p.size).sum(2)
            grads["x"] = in_order(v, x_grad, p.channels_last).astype(p.dtype, copy=False)
        if "weight" in wrt:
            grads["weight"] = np.ascontiguousarray(partial.sum(0)[:, :channels].T).reshape(weight.shape)
        return grads


register_kernel(keys.TRANSPOSED.op, Gather(), dtypes=FLOATS)
register_kernel(keys.TRANSPOSED_GRAD.op, GatherGrad(), dtypes=FLOATS)
