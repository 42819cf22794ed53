"""Deformable convolution and aggregation, backward, with no column buffer and no atomics.

Any output can add to any pixel, so a task owns a block of *channels* of the image's gradient, for a run of
images. Tile by tile and tap by tap it multiplies the output's gradient by the transposed weights, scatters
that to the corners, and keeps the samples for one product that adds to the weights' gradient.

Blocks each give a part of the offsets' and mask's gradients, and runs of images a part of the weights'. The
parts follow from the shapes alone and are added in order, so the thread count changes no bit.
"""

from typing import NamedTuple

from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant, address
from oddconv.kernels.cpu.compiler.translate import inline, routine
from oddconv.kernels.cpu.deform.sampling import Sampler, Table, locate, open_table
from oddconv.kernels.cpu.deform.sampling_backward import Planes, position_grads, unblend
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear, read_tile
from oddconv.kernels.cpu.simd.tile import Panels, list_rows, multiply
from oddconv.kernels.cpu.simd.vector import fma, load, load_first, splat, store, store_part


class Tiling(NamedTuple):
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


class Job(NamedTuple):
    sampler: Sampler
    grad: Pixels
    weights: Floats  # null if only the weights' gradient is wanted
    tiling: Tiling
    pixels: int  # in an image
    x_grad: Pixels  # each gradient is null unless it is wanted
    offset_grad: Pixels  # of axis 0; its images are (part, image)
    axis_step: int
    mask_grad: Pixels
    weight_grad: Floats  # [runs, groups, channels, taps, sums_step]; depthwise, [runs, taps, sums_step]


class Scratch(NamedTuple):
    table: Table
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
def _block_of(z: Tiling, channel: int) -> int:
    return channel // z.channels * z.blocks + channel % z.channels // z.block


@routine
def _samples_grad(v: Variant, job: Job, b: Scratch, block: _Block, tap: int, count: int, target: Floats) -> None:
    z, taps, panels = job.tiling, job.sampler.geometry.taps, -(-block.channels // v.width)
    if v.depthwise:
        for j in range(0, block.channels, v.lanes):
            weights = load_first(v, job.weights + (tap * z.sums_step + block.start + j), block.channels - j)
            for i in range(count):
                store(target + (i * z.samples_step + j), weights * load(v, b.grad + (i * z.grad_step + j)))
        return
    for i in range(count):
        clear(v, target + i * z.samples_step, z.block)
    tap_size, panel = z.out_channels * v.width, block.group * -(-z.channels // v.width) + block.start // v.width
    weights = Panels(job.weights + (panel * taps + tap) * tap_size, v.width, taps * tap_size, panels)
    multiply(v, b.reads, 1, weights, z.out_channels, b.writes, count, z.cached)


@routine
def _scatter(v: Variant, job: Job, b: Scratch, block: _Block, image: int, first: int, count: int) -> None:
    """Everything for one tile but the weights' gradient."""
    s, g, z, t = job.sampler, job.sampler.geometry, job.tiling, b.table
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
def _weight_sums(job: Job, block: _Block) -> Floats:
    z, taps = job.tiling, job.sampler.geometry.taps
    return job.weight_grad + ((block.run * z.groups + block.group) * z.channels + block.start) * taps * z.sums_step


@routine
def _weight_grad(v: Variant, job: Job, b: Scratch, block: _Block, count: int) -> None:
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
def _clear_image_grad(v: Variant, job: Job, block: _Block, image: int) -> None:
    """Each task clears the sums that it owns, which also brings them into its cache."""
    z = job.tiling
    for pixel in range(job.pixels if address(job.x_grad.data) else 0):
        row = at(job.x_grad, image, pixel, block.group * z.channels + block.start)
        for j in range(0, block.channels, v.lanes):
            store_part(v, row + j, splat(v, 0), block.channels - j)


def backward(v: Variant, job: Job, index: int, b: Scratch) -> None:
    g, z = job.sampler.geometry, job.tiling
    start = index % z.blocks * z.block
    block = _Block(index // z.blocks // z.groups, index // z.blocks % z.groups, start, min(z.block, z.channels - start))
    clear(v, b.grad, z.tile * z.grad_step)
    clear(v, b.samples, z.tile * z.samples_step)
    clear(v, b.dots, v.corners * b.table.step)
    clear(v, b.waste, z.block + z.sums_step)
    column, columns = (start, block.channels) if v.depthwise else (block.group * z.out_channels, z.out_channels)
    if address(job.weight_grad) and not v.depthwise:
        clear(v, _weight_sums(job, block), block.channels * g.taps * z.sums_step)
    for image in range(block.run * z.batch // z.runs, (block.run + 1) * z.batch // z.runs):
        _clear_image_grad(v, job, block, image)
        for first in range(0, g.outputs, z.tile):
            count = min(z.tile, g.outputs - first)
            open_table(v, g, b.table, first, count)
            read_tile(v, job.grad, (image, first, column), b.grad, z.grad_step, count, columns)
            _scatter(v, job, b, block, image, first, count)
            if address(job.weight_grad):
                _weight_grad(v, job, b, block, count)
