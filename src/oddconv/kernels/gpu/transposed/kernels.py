"""Depthwise transposed convolution as a gather: every output is summed in registers and stored once.

One code serves both memory orders. A tensor is [planes, height, width, inner], where `inner` is the channels
if they come last, and 1 otherwise. Forward, a program owns a run of that memory in several rows of the same
phase, which share their taps and so their weights. Backward, it owns a tile of the input and reads the output's
gradient once for the gradients of both x and the weight; the latter is left in one part for each tile.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu.common.phases import axes_of, coarse_cell, fine_cell, tried_tap
from oddconv.kernels.gpu.launching import Configured, Size, Tile, blocks, kernel, relu, split, tile
from oddconv.kernels.gpu.tensors import contiguous, dense_image, empty_image, stored_dtype
from oddconv.ops.transposed import TransposedProblem


@kernel("bias")
def _forward(
    x: Tile, weight: Tile, bias: Tile, residual: Tile, out: Tile,
    height: Size, width: Size, out_height: Size, out_width: Size,
    Y: tl.constexpr, X: tl.constexpr, CHANNELS: tl.constexpr, MULTIPLIER: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, ROWS: tl.constexpr, RUN: tl.constexpr, RELU: tl.constexpr,
) -> None:  # fmt: skip
    INNER: tl.constexpr = CHANNELS * MULTIPLIER if CHANNELS_LAST else 1
    run, rest = split(tl.program_id(0), tl.cdiv(out_width * INNER, RUN))
    phase, rest = split(rest, Y.stride)
    band, plane = split(rest, tl.cdiv(out_height, ROWS * Y.stride))
    row, lane = (band * ROWS + tl.arange(0, ROWS)) * Y.stride + phase, run * RUN + tl.arange(0, RUN)
    column, in_row = lane // INNER, lane < out_width * INNER
    if CHANNELS_LAST:
        channel = lane % INNER
        x += plane.to(tl.int64) * height * width * CHANNELS
    else:
        channel = tl.zeros_like(lane) + plane % (CHANNELS * MULTIPLIER)
        x += (plane // MULTIPLIER).to(tl.int64) * height * width

    sums = tl.zeros((ROWS, RUN), tl.float32)
    for attempt in tl.range(Y.tries * X.tries, loop_unroll_factor=4):
        tap_y, tap_x = tried_tap(phase, attempt // X.tries, Y), tried_tap(column, attempt % X.tries, X)
        source_y, found_y = coarse_cell(row, tap_y, height, Y)
        source_x, found_x = coarse_cell(column, tap_x, width, X)
        at = (source_y * width)[:, None] + source_x[None, :]
        if CHANNELS_LAST:
            at = at * CHANNELS + (channel // MULTIPLIER)[None, :]
        values = tl.load(x + at, found_y[:, None] & found_x[None, :], 0.0).to(tl.float32)
        filters = weight + (channel * Y.kernel + tap_y) * X.kernel + tap_x
        sums += values * tl.load(filters, found_x & (tap_y < Y.kernel), 0.0).to(tl.float32)[None, :]

    if bias is not None:
        sums += tl.load(bias + channel).to(tl.float32)[None, :]
    base = plane.to(tl.int64) * out_height * out_width * INNER
    at, stored = (row * out_width * INNER)[:, None] + lane[None, :], (row < out_height)[:, None] & in_row[None, :]
    if residual is not None:
        sums += tl.load(residual + base + at, stored, 0.0).to(tl.float32)
    tl.store(out + base + at, relu(sums) if RELU else sums, stored)


@kernel()
def _backward(
    grad: Tile, x: Tile, weight: Tile, x_grad: Tile, partials: Tile,
    height: Size, width: Size, out_height: Size, out_width: Size,
    Y: tl.constexpr, X: tl.constexpr, CHANNELS: tl.constexpr, MULTIPLIER: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, PIXELS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    TAPS: tl.constexpr = Y.kernel * X.kernel
    block, part = split(tl.program_id(0), (CHANNELS + LANES - 1) // LANES)
    index, image = split(part, tl.cdiv(height * width, PIXELS))
    pixel, channel = index * PIXELS + tl.arange(0, PIXELS), block * LANES + tl.arange(0, LANES)
    live = (pixel < height * width)[:, None] & (channel < CHANNELS)[None, :]
    base = image.to(tl.int64) * height * width * CHANNELS
    grad += image.to(tl.int64) * out_height * out_width * (CHANNELS * MULTIPLIER)
    if CHANNELS_LAST:
        at = pixel[:, None] * CHANNELS + channel[None, :]
    else:
        at = pixel[:, None] + channel[None, :] * height * width
    if partials is not None:
        values = tl.load(x + base + at, live, 0.0).to(tl.float32)
        partials += part.to(tl.int64) * (CHANNELS * MULTIPLIER * TAPS)

    sums = tl.zeros((PIXELS, LANES), tl.float32)
    for step in tl.range(MULTIPLIER * TAPS, loop_unroll_factor=2):
        tap, copy = split(step, TAPS)
        row, found_y = fine_cell(pixel // width, tap // X.kernel, out_height, Y)
        column, found_x = fine_cell(pixel % width, tap % X.kernel, out_width, X)
        target, output = row * out_width + column, channel * MULTIPLIER + (copy if MULTIPLIER > 1 else 0)
        if CHANNELS_LAST:
            grad_at = target[:, None] * (CHANNELS * MULTIPLIER) + output[None, :]
        else:
            grad_at = target[:, None] + output[None, :] * out_height * out_width
        grads = tl.load(grad + grad_at, live & (found_y & found_x)[:, None], 0.0).to(tl.float32)
        if x_grad is not None:
            sums += grads * tl.load(weight + output * TAPS + tap, channel < CHANNELS, 0.0).to(tl.float32)[None, :]
        if partials is not None:  # [tiles, multiplier, taps, channels]
            tl.store(partials + step * CHANNELS + channel, tl.sum(grads * values, 0), channel < CHANNELS)
    if x_grad is not None:
        tl.store(x_grad + base + at, sums, live)


class _Frame(NamedTuple):
    height: int
    width: int
    out_height: int
    out_width: int


def _frame_of(p: TransposedProblem) -> _Frame:
    return _Frame(height=p.size[0], width=p.size[1], out_height=p.out_size[0], out_width=p.out_size[1])


class ForwardPlan(NamedTuple):
    inner: int
    rows: int  # in a tile
    run: int  # elements of each
    forward: Configured


def plan_forward(p: TransposedProblem) -> ForwardPlan:
    inner, rows, run = (p.channels * p.multiplier, 8, 512) if p.channels_last else (1, 16, 64)
    along_y, along_x = axes_of(p.window)
    configured = _forward.configure(
        warps=4 if p.channels_last else 2,
        Y=along_y,
        X=along_x,
        CHANNELS=p.channels,
        MULTIPLIER=p.multiplier,
        CHANNELS_LAST=p.channels_last,
        ROWS=rows,
        RUN=run,
        RELU=p.relu,
    )
    return ForwardPlan(inner, rows, run, configured)


class BackwardPlan(NamedTuple):
    pixels: int  # in a tile
    channel_blocks: int
    backward: Configured


def plan_backward(p: TransposedProblem) -> BackwardPlan:
    lanes = tile(p.channels, 1, 32) if p.channels_last else 1
    pixels = min(2048 // lanes, 512)
    along_y, along_x = axes_of(p.window)
    configured = _backward.configure(
        warps=blocks(pixels * lanes, 512),
        Y=along_y,
        X=along_x,
        CHANNELS=p.channels,
        MULTIPLIER=p.multiplier,
        CHANNELS_LAST=p.channels_last,
        PIXELS=pixels,
        LANES=lanes,
    )
    return BackwardPlan(pixels, blocks(p.channels, lanes), configured)


def forward(
    p: TransposedProblem, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    plan, stride = plan_forward(p), p.window.stride[0]
    out = empty_image(p.out_shape, stored_dtype(p), x.device, p.channels_last)
    batch, channels, height, width = p.out_shape
    planes, bands = batch * channels // plan.inner, blocks(height, plan.rows * stride)
    plan.forward.enqueue(
        planes * bands * stride * blocks(width * plan.inner, plan.run),
        _frame_of(p),
        x=dense_image(x, p.channels_last),
        weight=weight.contiguous(),
        bias=contiguous(bias),
        residual=None if residual is None else dense_image(residual, p.channels_last),
        out=out,
    )
    return out


def backward(
    p: TransposedProblem, grad: Tensor, x: Tensor, weight: Tensor, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    plan = plan_backward(p)
    tiles, grads, partials = p.batch * blocks(math.prod(p.size), plan.pixels), {}, None
    if "x" in wrt:
        grads["x"] = empty_image(x.shape, stored_dtype(p), x.device, p.channels_last)
    if "weight" in wrt:
        partials = x.new_empty((tiles, p.multiplier, *p.window.kernel, p.channels), dtype=torch.float32)
    if wrt & {"x", "weight"}:
        plan.backward.enqueue(
            tiles * plan.channel_blocks,
            _frame_of(p),
            grad=dense_image(grad, p.channels_last),
            x=dense_image(x, p.channels_last),
            weight=weight.contiguous(),
            x_grad=grads.get("x"),
            partials=partials,
        )
    if partials is not None:
        grads["weight"] = partials.sum(0).movedim(-1, 0)
    if "bias" in wrt:
        grads["bias"] = grad.sum((0, 2, 3), dtype=torch.float32)
    return grads
