"""Deformable convolution and aggregation, backward, with no column buffer and no atomics.

A task has a block of channels, a cut of the taps, and one band of outputs in each of a run of images. Tile by tile
and tap by tap it multiplies the output's gradient by the transposed weights, scatters that to the corners in its
window, and keeps the samples for one product that adds to the weights' gradient.

Blocks each give a part of the offsets' and mask's gradients, and bands and runs a part of the weights'.

`Job` and `Scratch` give the layouts, and `backward.py` makes the launch.
"""

from typing import NamedTuple

from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant, address
from oddconv.kernels.cpu.compiler.translate import inline, routine
from oddconv.kernels.cpu.deform.sampling import Sampler, Table, locate, open_table
from oddconv.kernels.cpu.deform.sampling_backward import Planes, position_grads, unblend
from oddconv.kernels.cpu.deform.windows import COLUMNS, END, FIRST, HIGH, LOW, START, Blocks, Windows
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear, read_tile
from oddconv.kernels.cpu.simd.tile import Panels, list_rows, multiply
from oddconv.kernels.cpu.simd.vector import fma, load, load_first, splat, store, store_part


class Tiling(NamedTuple):
    """The tile sizes and buffer strides of the backward pass.

    A depthwise variant has one group, of all the channels.
    """

    batch: int
    runs: int  # of images
    out_channels: int  # in a group
    tile: int
    grad_step: int
    samples_step: int
    sums_step: int
    cached: int


class Job(NamedTuple):
    sampler: Sampler
    grad: Pixels
    weights: Floats  # null if only the weights' gradient is wanted
    blocks: Blocks
    tiling: Tiling
    windows: Windows  # each gradient is null unless it is wanted
    offset_grad: Pixels  # of axis 0; its images are (part, image)
    axis_step: int
    mask_grad: Pixels
    weight_grad: Floats  # [runs * bands, groups, channels, taps, sums_step]; depthwise, [runs * bands, taps, sums_step]


class Scratch(NamedTuple):
    table: Table
    grad: Floats  # [tile, grad_step]: the output's gradient
    samples: Floats  # [tile, samples_step]: every tap's samples, then one tap's gradient of them
    dots: Floats
    waste: Floats
    reads: Int64s
    writes: Int64s


class _Share(NamedTuple):
    """What a task computes."""

    part: int  # of the weights' gradient
    group: int
    start: int  # the first channel, within the group
    channels: int
    first_tap: int
    taps: int


class _Window(NamedTuple):
    sums: Floats
    low: int
    high: int


@inline
def _block_of(c: Blocks, channel: int) -> int:
    return channel // c.channels * c.blocks + channel % c.channels // c.block


@routine
def _samples_grad(v: Variant, job: Job, b: Scratch, share: _Share, tap: int, count: int, target: Floats) -> None:
    """The gradient of one tap's samples for a tile: the output's gradient times the transposed weights."""
    c = job.blocks
    z = job.tiling
    taps = job.sampler.geometry.taps
    panels = -(-share.channels // v.width)
    if v.depthwise:
        for j in range(0, share.channels, v.lanes):
            weights = load_first(v, job.weights + (tap * z.sums_step + share.start + j), share.channels - j)
            for i in range(count):
                store(target + (i * z.samples_step + j), weights * load(v, b.grad + (i * z.grad_step + j)))
        return
    tap_size = z.out_channels * v.width
    panel = share.group * -(-c.channels // v.width) + share.start // v.width
    weights = Panels(job.weights + (panel * taps + tap) * tap_size, v.width, taps * tap_size, panels)
    multiply(v, b.reads, 1, weights, z.out_channels, b.writes, count, z.cached, False)


@routine
def _scatter(
    v: Variant, job: Job, b: Scratch, share: _Share, window: _Window, image: int, first: int, count: int
) -> None:
    """For one tile, compute the gradients of x, the offsets and the mask, and keep the samples."""
    s = job.sampler
    g = job.sampler.geometry
    c = job.blocks
    z = job.tiling
    t = b.table
    begin = share.group * c.channels + share.start
    grads = b.samples + (share.taps * c.block + v.lanes)
    list_rows(v, b.reads, b.grad, z.grad_step, count)
    list_rows(v, b.writes, grads, z.samples_step, count)
    for tap in range(share.first_tap, share.first_tap + share.taps):
        if address(job.weights):
            _samples_grad(v, job, b, share, tap, count, grads)
        done = 0
        samples = b.samples + (tap - share.first_tap) * share.channels
        while done < share.channels:
            channel = begin + done
            group = channel // g.offset_channels
            run = min(share.channels - done, (group + 1) * g.offset_channels - channel)
            sums = window.sums + (done if address(window.sums) else 0)
            planes = Planes(at(s.image, image, 0, channel), sums, c.step, window.low, window.high, b.waste, run)
            locate(v, s, t, image, group, tap, first, count)
            unblend(v, s, t, planes, count, grads + done, samples + done, z.samples_step, b.dots)
            part = _block_of(c, channel) - _block_of(c, group * g.offset_channels)
            place = part * z.batch + image, first, group * g.taps + tap
            position_grads(
                v, s, t, count, b.dots, at(job.offset_grad, *place), job.axis_step, at(job.mask_grad, *place)
            )
            done += run


@inline
def _weight_sums(v: Variant, job: Job, share: _Share, channel: int, tap: int) -> Floats:
    """A pointer to the partial weight gradient of one of this task's channels and taps."""
    c = job.blocks
    taps = job.sampler.geometry.taps
    step = job.tiling.sums_step
    if v.depthwise:
        return job.weight_grad + ((share.part * taps + share.first_tap + tap) * step + share.start + channel)
    row = (share.part * c.groups + share.group) * c.channels + share.start + channel
    return job.weight_grad + (row * taps + share.first_tap + tap) * step


@routine
def _weight_grad(v: Variant, job: Job, b: Scratch, share: _Share, count: int) -> None:
    z = job.tiling
    rows = share.taps * share.channels
    if v.depthwise:
        for tap in range(share.taps):
            for j in range(0, share.channels, v.lanes):
                samples = b.samples + (tap * share.channels + j)
                sums = _weight_sums(v, job, share, j, tap)
                value = splat(v, 0)
                for i in range(count):
                    value = fma(load(v, samples + i * z.samples_step), load(v, b.grad + (i * z.grad_step + j)), value)
                store(sums, load(v, sums) + value)
        return
    for tap in range(share.taps):
        for j in range(share.channels):
            b.writes[tap * share.channels + j] = address(_weight_sums(v, job, share, j, tap))
    for i in range(rows, rows + v.rows):
        b.writes[i] = address(b.waste)
    grad = Panels(b.grad, z.grad_step, v.width, z.sums_step // v.width)
    multiply(v, b.samples, z.samples_step, grad, count, b.writes, rows, z.cached, True)


@inline
def _open_window(v: Variant, job: Job, band: Int64s, number: int) -> _Window:
    """Clear and return this task's private part of the image's gradient.

    Each task clears the sums that it owns, which also brings them into its cache.
    """
    w = job.windows
    step = job.blocks.step
    if not address(w.sums):
        return _Window(w.sums, band[LOW], band[HIGH])
    sums = w.sums + (number * w.pixels + band[START]) * step
    size = (band[HIGH] - band[LOW]) * step
    for i in range(0, size, v.lanes):
        store_part(v, sums + i, splat(v, 0), size - i)
    return _Window(sums, band[LOW], band[HIGH])


def backward(v: Variant, job: Job, index: int, b: Scratch) -> None:
    g = job.sampler.geometry
    c = job.blocks
    z = job.tiling
    bands = job.windows.count
    part, number = divmod(index, c.cuts * c.groups * c.blocks)
    run = part // bands
    cut = number // c.blocks // c.groups
    start = number % c.blocks * c.block
    first_tap = cut * g.taps // c.cuts
    channels = min(c.block, c.channels - start)
    taps = (cut + 1) * g.taps // c.cuts - first_tap
    share = _Share(part, number // c.blocks % c.groups, start, channels, first_tap, taps)
    clear(v, b.grad, z.tile * z.grad_step)
    clear(v, b.samples, z.tile * z.samples_step)
    clear(v, b.dots, v.corners * b.table.step)
    clear(v, b.waste, c.block + z.sums_step)
    column, columns = (start, channels) if v.depthwise else (share.group * z.out_channels, z.out_channels)
    for tap in range(taps if address(job.weight_grad) else 0):
        for j in range(1 if v.depthwise else channels):
            clear(v, _weight_sums(v, job, share, j, tap), channels if v.depthwise else z.sums_step)
    for image in range(run * z.batch // z.runs, (run + 1) * z.batch // z.runs):
        band = job.windows.bands + (image * bands + part % bands) * COLUMNS
        window = _open_window(v, job, band, number)
        for first in range(band[FIRST], band[END], z.tile):
            count = min(z.tile, band[END] - first)
            open_table(v, g, b.table, first, count)
            read_tile(v, job.grad, (image, first, column), b.grad, z.grad_step, count, columns)
            _scatter(v, job, b, share, window, image, first, count)
            if address(job.weight_grad):
                _weight_grad(v, job, b, share, count)
