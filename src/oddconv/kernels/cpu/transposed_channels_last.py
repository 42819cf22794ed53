"""Depthwise transposed convolution with channels innermost, forward and backward.

It is a gather: lists made ahead give, for each output row and column, the inputs and taps that reach it.
A vector runs along the channels, and each output is stored once. Backward, a task owns a band of input rows;
one load of the output's gradient serves the input's gradient and the band's part of the weights'.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from oddconv.dispatch.kernel import Kernel
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.cpu.arrays import COPY_WORK, channel_sums, in_order, new_image
from oddconv.kernels.cpu.compiler import inline
from oddconv.kernels.cpu.machine import host
from oddconv.kernels.cpu.native import Floats, Int64s, Variant, address, registers
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import plain, round_up
from oddconv.kernels.cpu.vector import fma, load, load_part, rectify, splat, store, store_part
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.transposed import TransposedProblem

_BANDS = 64  # parts of the weights' gradient
_VECTORS = 4  # along the channels at a time


class _Links(NamedTuple):
    """Along one axis: for each place, its links to the other side. Offsets are in elements."""

    starts: Int64s  # [places + 1]
    others: Int64s
    taps: Int64s
    places: int


class _Job(NamedTuple):
    rows: _Links
    columns: _Links
    source: Floats  # forward, x; backward, the output's gradient
    image_size: int
    weights: Floats  # [taps, padded channels], and then the bias
    bias: Floats
    channels: int
    residual: Floats
    relu: int
    target: Floats  # forward, the output; backward, x's gradient or null
    x: Floats  # the rest is for the backward pass
    weight_grad: Floats  # [bands, taps, padded channels], or null
    weights_size: int
    band: int
    all_rows: int


@inline
def _gather(v: Variant, job: _Job, source: Floats, y: int, x: int, c: int, vectors: int, left: int, cell: int) -> None:
    """`vectors` is a constant once this is inlined, and so is `left` for all but the last channels."""
    sums = registers(splat(v, 0))
    for u in range(vectors):
        sums[u] = load(v, job.bias + (c + u * v.lanes))
    for i in range(job.rows.starts[y], job.rows.starts[y + 1]):
        row, row_weights = source + (job.rows.others[i] + c), job.weights + (job.rows.taps[i] + c)
        for j in range(job.columns.starts[x], job.columns.starts[x + 1]):
            pixel, weights = row + job.columns.others[j], row_weights + job.columns.taps[j]
            for u in range(vectors):
                sums[u] = fma(load_part(v, pixel + u * v.lanes, left), load(v, weights + u * v.lanes), sums[u])
    for u in range(vectors):
        value = sums[u]
        if address(job.residual):
            value = value + load_part(v, job.residual + (cell + c + u * v.lanes), left)
        store_part(v, job.target + (cell + c + u * v.lanes), rectify(v, value) if job.relu else value, left)


def _forward(v: Variant, job: _Job, index: int, scratch: int) -> None:
    image, y = divmod(index, job.rows.places)
    source = job.source + image * job.image_size
    for x in range(job.columns.places):
        cell, c = (index * job.columns.places + x) * job.channels, 0
        while c + 2 * _VECTORS * v.lanes <= job.channels:
            _gather(v, job, source, y, x, c, 2 * _VECTORS, v.lanes, cell)
            c += 2 * _VECTORS * v.lanes
        while c + 2 * v.lanes <= job.channels:
            _gather(v, job, source, y, x, c, 2, v.lanes, cell)
            c += 2 * v.lanes
        while c < job.channels:
            _gather(v, job, source, y, x, c, 1, job.channels - c, cell)
            c += v.lanes


@inline
def _collect(
    v: Variant, job: _Job, grad: Floats, y: int, x: int, c: int, vectors: int, left: int, cell: int, partial: Floats
) -> None:
    sums, inputs = registers(splat(v, 0)), registers(splat(v, 0))
    for u in range(vectors):
        sums[u], inputs[u] = splat(v, 0), load_part(v, job.x + (cell + c + u * v.lanes), left)
    for i in range(job.rows.starts[y], job.rows.starts[y + 1]):
        for j in range(job.columns.starts[x], job.columns.starts[x + 1]):
            pixel, tap = (
                grad + (job.rows.others[i] + job.columns.others[j] + c),
                job.rows.taps[i] + job.columns.taps[j] + c,
            )
            for u in range(vectors):
                value, place = load_part(v, pixel + u * v.lanes, left), tap + u * v.lanes
                sums[u] = fma(value, load(v, job.weights + place), sums[u])
                if address(job.weight_grad):
                    store(partial + place, fma(value, inputs[u], load(v, partial + place)))
    if address(job.target):
        for u in range(vectors):
            store_part(v, job.target + (cell + c + u * v.lanes), sums[u], left)


def _backward(v: Variant, job: _Job, index: int, scratch: int) -> None:
    partial = job.weight_grad + index * job.weights_size
    for row in range(index * job.band, min((index + 1) * job.band, job.all_rows)):
        image, y = divmod(row, job.rows.places)
        grad = job.source + image * job.image_size
        for x in range(job.columns.places):
            cell, c = (row * job.columns.places + x) * job.channels, 0
            while c + _VECTORS * v.lanes <= job.channels:
                _collect(v, job, grad, y, x, c, _VECTORS, v.lanes, cell, partial)
                c += _VECTORS * v.lanes
            while c < job.channels:
                _collect(v, job, grad, y, x, c, 1, job.channels - c, cell, partial)
                c += v.lanes


@functools.lru_cache(256)
def _links(p: TransposedProblem, padded: int, backward: bool) -> tuple[_Links, _Links]:
    w, channels = p.window, p.channels * p.multiplier
    own, other = (p.size, p.out_size) if backward else (p.out_size, p.size)

    def along(axis: int, step: int, tap_step: int) -> _Links:
        inputs, taps = np.indices((p.size[axis], w.kernel[axis]), np.int64).reshape(2, -1)
        outputs = inputs * w.stride[axis] - w.pad_begin[axis] + taps * w.dilation[axis]
        places, others = (inputs, outputs) if backward else (outputs, inputs)
        kept = np.flatnonzero((outputs >= 0) & (outputs < p.out_size[axis]))
        kept = kept[places[kept].argsort(kind="stable")]
        starts = places[kept].searchsorted(np.arange(own[axis] + 1)).astype(np.int64)
        return _Links(starts, others[kept] * step, taps[kept] * tap_step, own[axis])

    return along(0, other[1] * channels, w.kernel[1] * padded), along(1, channels, padded)


def _by_tap(v: Variant, p: TransposedProblem, weight: Array, bias: Array | None) -> Array:
    """[taps + 1, padded channels]: the weights, and then the bias."""
    channels = p.channels * p.multiplier
    table = np.zeros((p.window.taps + 1, round_up(channels, v.lanes)), v.dtype)
    table[:-1, :channels] = weight.reshape(channels, -1).T
    if bias is not None:
        table[-1, :channels] = bias
    return table


def _repeated(v: Variant, p: TransposedProblem, x: Array) -> Any:
    """Channels-last, with each channel once for each of its outputs."""
    x = in_order(v, x, channels_last=True).transpose(0, 2, 3, 1)
    return x if p.multiplier == 1 else x.repeat(p.multiplier, 3)


class Gather(Kernel):
    name = "channels_last"

    def run(
        self,
        p: TransposedProblem,
        state: None,
        /,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        v, channels = plain(host(), p.dtype), p.out_shape[1]
        weights, out = _by_tap(v, p, weight, bias), new_image(v, p.out_shape, channels_last=True)
        added = None if residual is None else in_order(v, residual, channels_last=True)
        job = _Job(
            *_links(p, weights.shape[1], False), _repeated(v, p, x), p.size[0] * p.size[1] * channels,
            weights, weights[-1], channels, added, p.relu, out, None, None, 0, 0, 0,
        )  # fmt: skip
        launch(_forward, v, job, p.batch * p.out_size[0], 2 * p.work + out.size * COPY_WORK)
        return in_order(v, out, p.channels_last).astype(p.dtype, copy=False)


class GatherGrad(Kernel):
    name = "channels_last"

    def run(
        self, p: TransposedProblem, state: None, /, wrt: frozenset[str], grad: Array, x: Array, weight: Array
    ) -> dict[str, Array]:
        v, channels = plain(host(), p.dtype), p.out_shape[1]
        grads = {"bias": channel_sums(v, grad)} if "bias" in wrt else {}
        if wrt <= {"bias"}:
            return grads
        weights, rows = _by_tap(v, p, weight, None)[:-1], p.batch * p.size[0]
        band = max(-(-rows // _BANDS), -(-256 // p.size[1]))
        bands = -(-rows // band)
        x_grad = new_image(v, (p.batch, channels, *p.size), channels_last=True) if "x" in wrt else None
        partial = np.zeros((bands, *weights.shape), v.dtype) if "weight" in wrt else None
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
        if partial is not None:
            grads["weight"] = np.ascontiguousarray(partial.sum(0)[:, :channels].T).reshape(weight.shape)
        return grads


register_kernel(keys.TRANSPOSED.op, Gather(), dtypes=FLOATS)
register_kernel(keys.TRANSPOSED_GRAD.op, GatherGrad(), dtypes=FLOATS)
