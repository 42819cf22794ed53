"""Depthwise transposed convolution as a gather: every output is summed in registers and stored once.

x [N, C, H, W] and weight [C, multiplier, kh, kw] -> out [N, C * multiplier, oH, oW], in the memory order of x.

One code serves both memory orders. A tensor is [planes, height, width, inner], where `inner` is the channels
if they come last, and 1 otherwise. Forward, a program owns a run of that memory in several rows of the same
phase, which share their taps and so their weights. Backward, it owns a tile of the input and reads the output's
gradient once for the gradients of both x and the weight; the latter is left in one part for each tile.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Call, Operands, Run
from oddconv.kernels.gpu.common.epilogue import NO_EPILOGUE, PER_CHANNEL, normalised, per_channel, relu
from oddconv.kernels.gpu.common.images import OnImages, sizes_of
from oddconv.kernels.gpu.common.phases import axes_of, coarse_cell, fine_cell, tried_tap
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Size, Tile, blocks, kernel, split, tile
from oddconv.kernels.gpu.tensors import allocator, reader, stored_dtype
from oddconv.ops.images import ImageSpec
from oddconv.ops.transposed import TransposedProblem


@kernel(*PER_CHANNEL)
def _forward(
    x: Tile, weight: Tile, residual: Tile, out: Tile,
    bias: Tile, mean: Tile, variance: Tile, scale: Tile, shift: Tile, eps: Tile,
    height: Size, width: Size, out_height: Size, out_width: Size,
    Y: tl.constexpr, X: tl.constexpr, CHANNELS: tl.constexpr, MULTIPLIER: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, ROWS: tl.constexpr, RUN: tl.constexpr, RELU: tl.constexpr,
) -> None:  # fmt: skip
    """Gather the taps that reach one tile of outputs, ROWS rows by RUN elements, and apply the epilogue."""
    INNER: tl.constexpr = CHANNELS * MULTIPLIER if CHANNELS_LAST else 1
    run, rest = split(tl.program_id(0), tl.cdiv(out_width * INNER, RUN))
    phase, rest = split(rest, Y.stride)
    band, plane = split(rest, tl.cdiv(out_height, ROWS * Y.stride))
    row = (band * ROWS + tl.arange(0, ROWS)) * Y.stride + phase
    lane = run * RUN + tl.arange(0, RUN)
    column = lane // INNER
    in_row = lane < out_width * INNER
    if CHANNELS_LAST:
        channel = lane % INNER
        x += plane.to(tl.int64) * height * width * CHANNELS
    else:
        channel = tl.zeros_like(lane) + plane % (CHANNELS * MULTIPLIER)
        x += (plane // MULTIPLIER).to(tl.int64) * height * width

    sums = tl.zeros((ROWS, RUN), tl.float32)
    for attempt in tl.range(Y.tries * X.tries, loop_unroll_factor=4):
        tap_y = tried_tap(phase, attempt // X.tries, Y)
        tap_x = tried_tap(column, attempt % X.tries, X)
        source_y, found_y = coarse_cell(row, tap_y, height, Y)
        source_x, found_x = coarse_cell(column, tap_x, width, X)
        at = (source_y * width)[:, None] + source_x[None, :]
        if CHANNELS_LAST:
            at = at * CHANNELS + (channel // MULTIPLIER)[None, :]
        values = tl.load(x + at, found_y[:, None] & found_x[None, :], 0.0).to(tl.float32)
        filters = weight + (channel * Y.kernel + tap_y) * X.kernel + tap_x
        sums += values * tl.load(filters, found_x & (tap_y < Y.kernel), 0.0).to(tl.float32)[None, :]

    sums = normalised(sums, (channel, in_row), bias, mean, variance, scale, shift, eps)
    base = plane.to(tl.int64) * out_height * out_width * INNER
    at = (row * out_width * INNER)[:, None] + lane[None, :]
    stored = (row < out_height)[:, None] & in_row[None, :]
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
    """The gradient of x for one tile of input pixels and channels, and that tile's part of the weight's gradient."""
    TAPS: tl.constexpr = Y.kernel * X.kernel
    block, part = split(tl.program_id(0), (CHANNELS + LANES - 1) // LANES)
    index, image = split(part, tl.cdiv(height * width, PIXELS))
    pixel = index * PIXELS + tl.arange(0, PIXELS)
    channel = block * LANES + tl.arange(0, LANES)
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
        target = row * out_width + column
        output = channel * MULTIPLIER + (copy if MULTIPLIER > 1 else 0)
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


class Forward(OnImages[TransposedProblem]):
    def __init__(self, spec: ImageSpec, target: Target) -> None:
        p = spec.layer
        self._inner = p.channels * p.multiplier if p.channels_last else 1
        self._rows, self._run = (8, 512) if p.channels_last else (16, 64)  # in a tile, and the elements of each
        along_y, along_x = axes_of(p.window)
        self._kernel = _forward.configure(
            warps=4 if p.channels_last else 2,
            eps=float(p.eps),
            Y=along_y,
            X=along_x,
            CHANNELS=p.channels,
            MULTIPLIER=p.multiplier,
            CHANNELS_LAST=p.channels_last,
            ROWS=self._rows,
            RUN=self._run,
            RELU=p.relu,
        )

    def reshape(self, call: Call[TransposedProblem]) -> Run:
        p = call.problem
        batch, channels, height, width = p.out_shape
        stride = p.window.stride[0]
        planes = batch * channels // self._inner
        bands = blocks(height, self._rows * stride)
        programs = planes * bands * stride * blocks(width * self._inner, self._run)
        forward = self._kernel.fixing(NO_EPILOGUE, sizes_of(p.size, p.out_size))
        epilogue = per_channel(call)
        x = reader(call, "x", p.channels_last)
        residual = reader(call, "residual", p.channels_last)
        weight = reader(call, "weight")
        empty = allocator(call, p.out_shape, stored_dtype(p), p.channels_last)

        def run(operands: Operands) -> Tensor:
            out = empty()
            forward.enqueue(
                programs,
                epilogue(operands),
                x=x(operands),
                weight=weight(operands),
                residual=residual(operands),
                out=out,
            )
            return out

        return run


class Backward(OnImages[TransposedProblem]):
    def __init__(self, spec: ImageSpec, target: Target) -> None:
        p = spec.layer
        self._lanes = tile(p.channels, 1, 32) if p.channels_last else 1
        self._pixels = min(2048 // self._lanes, 512)  # in a tile
        along_y, along_x = axes_of(p.window)
        self._kernel = _backward.configure(
            warps=blocks(self._pixels * self._lanes, 512),
            Y=along_y,
            X=along_x,
            CHANNELS=p.channels,
            MULTIPLIER=p.multiplier,
            CHANNELS_LAST=p.channels_last,
            PIXELS=self._pixels,
            LANES=self._lanes,
        )

    def reshape(self, call: Call[TransposedProblem]) -> Run:
        p = call.problem
        wanted = call.wanted
        tiles = p.batch * blocks(math.prod(p.size), self._pixels)
        backward = self._kernel.fixing(sizes_of(p.size, p.out_size))
        grad = reader(call, "grad", p.channels_last)
        x = reader(call, "x", p.channels_last)
        weight = reader(call, "weight")
        empty_x_grad = allocator(call, call.layouts["x"].shape, stored_dtype(p), p.channels_last)
        empty_partials = allocator(call, (tiles, p.multiplier, *p.window.kernel, p.channels), torch.float32)

        def run(operands: Operands) -> dict[str, Tensor]:
            grads = {"x": empty_x_grad()} if "x" in wanted else {}
            partials = empty_partials() if "weight" in wanted else None
            if wanted & {"x", "weight"}:
                backward.enqueue(
                    tiles * blocks(p.channels, self._lanes),
                    grad=grad(operands),
                    x=x(operands),
                    weight=weight(operands),
                    x_grad=grads.get("x"),
                    partials=partials,
                )
            if partials is not None:
                grads["weight"] = partials.sum(0).movedim(-1, 0)
            if "bias" in wanted:
                grads["bias"] = operands["grad"].sum((0, 2, 3), dtype=torch.float32)
            return grads

        return run
