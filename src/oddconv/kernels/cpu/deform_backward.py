"""Deformable convolution and aggregation, backward, with no column buffer and no atomics.

Any output can add to any pixel, so a task owns a block of *channels* of the image's gradient, for a run of
images. Tile by tile and tap by tap it multiplies the output's gradient by the transposed weights, scatters
that to the corners, and keeps the samples for one product that adds to the weights' gradient.

Blocks each give a part of the offsets' and mask's gradients, and runs of images a part of the weights'. The
parts follow from the shapes alone and are added in order, so the thread count changes no bit.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from oddconv.dispatch.kernel import Declined, Kernel, Score
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.buffers import aligned, zeros
from oddconv.kernels.cpu import sampling
from oddconv.kernels.cpu.arrays import channel_sums, in_order, new_image, pack, pixels
from oddconv.kernels.cpu.compiler import inline, routine
from oddconv.kernels.cpu.deform_depthwise import Depthwise, tap_weights
from oddconv.kernels.cpu.machine import Machine, host
from oddconv.kernels.cpu.matrix import Pixels, at, clear, read_tile
from oddconv.kernels.cpu.native import Floats, Int64s, Variant, address, floats_at, int64s_at
from oddconv.kernels.cpu.sampling import Geometry, Sampler, Sampling, Table, locate, open_table
from oddconv.kernels.cpu.sampling_backward import Planes, position_grads, unblend
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import Panels, list_rows, multiply, plain, round_up, row_step, tiled
from oddconv.kernels.cpu.vector import fma, load, load_first, splat, store, store_part
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.deform import DeformProblem

_TASKS = 32  # wanted, where the shapes allow it


class _Tiling(NamedTuple):
    """A depthwise variant has one group, of all the channels."""

    batch: int
    runs: int  # of images
    groups: int
    channels: int  # in a group
    out_channels: int  # in a group
    block: int
    blocks: int  # in a group
    tile: int
    grad_step: int
    samples_step: int
    sums_step: int
    cached: int


class _Job(NamedTuple):
    sampler: Sampler
    grad: Pixels
    weights: Floats  # null if only the weights' gradient is wanted
    tiling: _Tiling
    pixels: int  # in an image
    x_grad: Pixels  # each gradient is null unless it is wanted
    offset_grad: Pixels  # of axis 0; its images are (part, image)
    axis_step: int
    mask_grad: Pixels
    weight_grad: Floats  # [runs, groups, channels, taps, sums_step]; depthwise, [runs, taps, sums_step]


class _Buffers(NamedTuple):
    grad: Floats  # [tile, grad_step]: the output's gradient
    samples: Floats  # [tile, samples_step]: every tap's samples, then one tap's gradient of them
    dots: Floats
    waste: Floats
    reads: Int64s
    writes: Int64s


class _Block(NamedTuple):
    run: int
    group: int
    start: int  # the first channel, within the group
    channels: int


@inline
def _block_of(z: _Tiling, channel: int) -> int:
    return channel // z.channels * z.blocks + channel % z.channels // z.block


@routine
def _samples_grad(v: Variant, job: _Job, b: _Buffers, block: _Block, tap: int, count: int, target: Floats) -> None:
    z, taps, panels = job.tiling, job.sampler.geometry.taps, -(-block.channels // v.width)
    if v.depthwise:
        for j in range(0, block.channels, v.lanes):
            weights = load_first(v, job.weights + (tap * z.channels + block.start + j), block.channels - j)
            for i in range(count):
                store(target + (i * z.samples_step + j), weights * load(v, b.grad + (i * z.grad_step + j)))
        return
    for i in range(count):
        clear(v, target + i * z.samples_step, z.block)
    tap_size, panel = z.out_channels * v.width, block.group * -(-z.channels // v.width) + block.start // v.width
    weights = Panels(job.weights + (panel * taps + tap) * tap_size, v.width, taps * tap_size, panels)
    multiply(v, b.reads, 1, weights, z.out_channels, b.writes, count, z.cached)


@routine
def _scatter(v: Variant, job: _Job, b: _Buffers, t: Table, block: _Block, image: int, first: int, count: int) -> None:
    """Everything for one tile but the weights' gradient."""
    s, g, z = job.sampler, job.sampler.geometry, job.tiling
    begin, grads = block.group * z.channels + block.start, b.samples + (g.taps * z.block + v.lanes)
    list_rows(v, b.reads, b.grad, z.grad_step, count)
    list_rows(v, b.writes, grads, z.samples_step, count)
    for tap in range(g.taps):
        if address(job.weights):
            _samples_grad(v, job, b, block, tap, count, grads)
        done = 0
        while done < block.channels:
            channel = begin + done
            group = channel // g.offset_channels
            run = min(block.channels - done, (group + 1) * g.offset_channels - channel)
            x_grad = at(job.x_grad, image, 0, channel)  # null stays null, since its steps are zero
            planes = Planes(at(s.image, image, 0, channel), x_grad, job.x_grad.pixel_step, b.waste, run)
            locate(v, s, t, image, group, tap, first, count)
            unblend(v, s, t, planes, count, grads + done, b.samples + (tap * z.block + done), z.samples_step, b.dots)
            part = _block_of(z, channel) - _block_of(z, group * g.offset_channels)
            place = part * z.batch + image, first, group * g.taps + tap
            position_grads(
                v, s, t, count, b.dots, at(job.offset_grad, *place), job.axis_step, at(job.mask_grad, *place)
            )
            done += run


@inline
def _weight_sums(job: _Job, block: _Block) -> Floats:
    z, taps = job.tiling, job.sampler.geometry.taps
    return job.weight_grad + ((block.run * z.groups + block.group) * z.channels + block.start) * taps * z.sums_step


@routine
def _weight_grad(v: Variant, job: _Job, b: _Buffers, block: _Block, count: int) -> None:
    z, taps = job.tiling, job.sampler.geometry.taps
    if v.depthwise:
        for tap in range(taps):
            sums = job.weight_grad + ((block.run * taps + tap) * z.sums_step + block.start)
            for j in range(0, block.channels, v.lanes):
                samples, value = b.samples + (tap * z.block + j), splat(v, 0)
                for i in range(count):
                    value = fma(load(v, samples + i * z.samples_step), load(v, b.grad + (i * z.grad_step + j)), value)
                store(sums + j, load(v, sums + j) + value)
        return
    sums, rows = _weight_sums(job, block), taps * block.channels
    for tap in range(taps):
        for j in range(block.channels):
            b.reads[tap * block.channels + j] = address(b.samples + (tap * z.block + j))
            b.writes[tap * block.channels + j] = address(sums + (j * taps + tap) * z.sums_step)
    for i in range(rows, rows + v.rows):
        b.reads[i], b.writes[i] = b.reads[0], address(b.waste)
    grad = Panels(b.grad, z.grad_step, v.width, z.sums_step // v.width)
    multiply(v, b.reads, z.samples_step, grad, count, b.writes, rows, z.cached)


@routine
def _clear_image_grad(v: Variant, job: _Job, block: _Block, image: int) -> None:
    """Each task clears the sums that it owns, which also brings them into its cache."""
    z = job.tiling
    for pixel in range(job.pixels if address(job.x_grad.data) else 0):
        row = at(job.x_grad, image, pixel, block.group * z.channels + block.start)
        for j in range(0, block.channels, v.lanes):
            store_part(v, row + j, splat(v, 0), block.channels - j)


def _backward(v: Variant, job: _Job, index: int, scratch: int) -> None:
    g, z = job.sampler.geometry, job.tiling
    start = index % z.blocks * z.block
    block = _Block(index // z.blocks // z.groups, index // z.blocks % z.groups, start, min(z.block, z.channels - start))
    grad = floats_at(v, scratch)
    samples = grad + z.tile * z.grad_step
    dots = samples + z.tile * z.samples_step
    waste = dots + v.corners * (z.tile + 16)
    reads, listed = int64s_at(address(waste + (z.block + z.sums_step))), z.tile + g.taps * z.block + v.rows
    b = _Buffers(grad, samples, dots, waste, reads, reads + listed)
    clear(v, grad, (address(reads) - scratch) // v.itemsize)
    column, columns = (start, block.channels) if v.depthwise else (block.group * z.out_channels, z.out_channels)
    if address(job.weight_grad) and not v.depthwise:
        clear(v, _weight_sums(job, block), block.channels * g.taps * z.sums_step)
    for image in range(block.run * z.batch // z.runs, (block.run + 1) * z.batch // z.runs):
        _clear_image_grad(v, job, block, image)
        for first in range(0, g.outputs, z.tile):
            count = min(z.tile, g.outputs - first)
            table, _ = open_table(v, g, address(reads + 2 * listed), first, count)
            read_tile(v, job.grad, (image, first, column), grad, z.grad_step, count, columns)
            _scatter(v, job, b, table, block, image, first, count)
            if address(job.weight_grad):
                _weight_grad(v, job, b, block, count)


@functools.lru_cache(256)
def _layout(p: Sampling, machine: Machine, depthwise: bool) -> tuple[Variant, Geometry, _Tiling, int]:
    """Also returns the most blocks that share one offset group."""
    if isinstance(p, AggregateProblem) or depthwise:
        groups, channels, out_channels = 1, p.channels, p.channels
        v = plain(machine, p.dtype, rank=p.window.rank, depthwise=1)
    else:
        groups, channels, out_channels = p.groups, p.channels // p.groups, p.out_channels // p.groups
        v = tiled(machine, p.dtype, min(channels, max(out_channels, 32), 32), rank=p.window.rank)
    g = sampling.geometry(v, p)
    wide = p.batch * p.channels >= 64 * _TASKS // 2  # wider blocks repeat less work, but make fewer tasks
    block = round_up(min(64 if wide else 32, channels), v.width)
    blocks = -(-channels // block)
    grad_step, samples_step = (
        row_step(v, block if v.depthwise else out_channels),
        row_step(v, (g.taps + 1) * block + v.lanes),
    )
    tile = round_up(min(max(machine.l2_bytes // 2 // ((grad_step + samples_step) * v.itemsize), 24), 96), v.rows)
    runs = min(p.batch, -(-_TASKS // (groups * blocks)))
    z = _Tiling(
        p.batch, runs, groups, channels, out_channels, block, blocks, tile,
        grad_step, samples_step, round_up(out_channels, v.width), machine.l1_bytes // 2,
    )  # fmt: skip
    owner = np.arange(p.channels).reshape(p.offset_groups, -1)
    owner = owner // channels * blocks + owner % channels // block
    return v, g, z, int((owner[:, -1] - owner[:, 0]).max()) + 1


def _scratch_bytes(v: Variant, g: Geometry, z: _Tiling) -> int:
    floats = z.tile * (z.grad_step + z.samples_step) + v.corners * (z.tile + 16) + z.block + z.sums_step
    return floats * v.itemsize + 16 * (z.tile + g.taps * z.block + v.rows) + sampling.table_bytes(v, z.tile) + 64


def _summed(parts: Array) -> Array:
    if len(parts) < 2:
        return np.asarray(parts[0] if len(parts) else parts.sum(0))
    total: Array = np.add(parts[0], parts[1], out=aligned(parts.shape[1:], parts.dtype))
    for part in parts[2:]:
        total += part
    return total


class Tiled(Kernel):
    name = "tiled"

    def score(self, problem: DeformProblem) -> float | Declined:
        return sampling.too_large(problem) or Score.TUNED

    def run(
        self,
        p: Sampling,
        state: None,
        /,
        wrt: frozenset[str],
        grad: Array,
        x: Array,
        offset: Array,
        weight: Array | None = None,
        mask: Array | None = None,
    ) -> dict[str, Array]:
        v, g, z, parts = _layout(p, host(), isinstance(self, TiledDepthwise))
        grads = {"bias": channel_sums(v, grad)} if "bias" in wrt else {}
        if wrt <= {"bias"}:
            return grads
        points, rank = p.offset_groups * g.taps, p.window.rank
        x_grad = offset_grad = mask_grad = weight_grad = weights = None
        moves, axis_step = pixels(v, None), 0
        if "x" in wrt:
            x_grad = new_image(v, x.shape, channels_last=True)
        if "offset" in wrt:
            offset_grad = zeros((parts, p.batch, points * rank, g.outputs), v.dtype)
            moves, axis_step = sampling.offsets(p, g, offset_grad.reshape(parts * p.batch, points * rank, g.outputs))
        if "mask" in wrt:
            mask_grad = zeros((parts * p.batch, points, g.outputs), v.dtype)
        if "weight" in wrt:
            allocate, rows = (zeros, g.taps) if v.depthwise else (aligned, g.taps * z.channels)
            weight_grad = allocate((z.runs, z.groups, rows, z.sums_step), v.dtype)
        if wrt & {"x", "offset", "mask"}:
            if weight is None or v.depthwise:
                weights = tap_weights(v, g, p.channels, weight)
            else:
                weights = pack(v, weight.reshape(z.groups, z.out_channels, z.channels, g.taps).transpose(0, 3, 1, 2))
        job = _Job(
            sampling.sampler(v, p, g, x, offset, mask), pixels(v, grad), weights, z, math.prod(p.size),
            pixels(v, x_grad), moves, axis_step, pixels(v, mask_grad), weight_grad,
        )  # fmt: skip
        work = 2 * (p.work + sampling.work(p, g))
        launch(_backward, v, job, z.runs * z.groups * z.blocks, work, _scratch_bytes(v, g, z))
        if x_grad is not None:
            grads["x"] = in_order(v, x_grad, p.channels_last).astype(p.dtype, copy=False)
        if offset_grad is not None:
            grads["offset"] = _summed(offset_grad).reshape(offset.shape)
        if mask_grad is not None:
            grads["mask"] = _summed(mask_grad.reshape(parts, p.batch, points, *p.out_size))
        if weight_grad is not None and weight is not None:
            by_output = _summed(weight_grad)[..., : z.out_channels].swapaxes(1, 2)
            grads["weight"] = in_order(v, by_output, channels_last=False).reshape(weight.shape)
        return grads


class TiledDepthwise(Tiled):
    name = "depthwise"

    def score(self, problem: Sampling) -> float | Declined:
        return Depthwise().score(problem)


register_kernel(keys.DEFORM_GRAD.op, Tiled(), dtypes=FLOATS)
register_kernel(keys.DEFORM_GRAD.op, TiledDepthwise(), dtypes=FLOATS)
register_kernel(keys.AGGREGATE_GRAD.op, TiledDepthwise(), dtypes=FLOATS)
