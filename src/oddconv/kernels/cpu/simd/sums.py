"""Adding up the parts of a gradient. Parts follow from the shapes and are added in order, whichever thread does it."""

import math
from typing import NamedTuple

from oddconv.kernels.cpu.compiler.native import Floats, Variant
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.matrix import Pixels, at
from oddconv.kernels.cpu.simd.packing import COPY_WORK, pixels
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import load_part, splat, store_part, total

_TASKS = 32
_SHORTEST = 256  # elements, or pixels, in a task
_STRETCH = 64  # vectors that are summed before they join a longer sum, which keeps the error down


class _Add(NamedTuple):
    parts: Floats
    added: int
    size: int
    run: int
    out: Floats


def _add(v: Variant, job: _Add, index: int) -> None:
    end = min((index + 1) * job.run, job.size)
    for i in range(index * job.run, end, v.lanes):
        value = splat(v, 0)
        for part in range(job.added):
            value = value + load_part(v, job.parts + (part * job.size + i), end - i)
        store_part(v, job.out + i, value, end - i)


def add_parts(program: Program, parts: View, out: View, count: int | None = None) -> None:
    """Sum a dense array over its first axis, or over the first `count` of that. `out` may be its first part."""
    size = math.prod(parts.shape[1:])
    run = max(-(-size // (64 * _TASKS)) * 32, _SHORTEST)
    added = parts.shape[0] if count is None else count
    job = _Add(parts=parts, added=added, size=size, run=run, out=out)
    work = math.prod(parts.shape) * COPY_WORK
    program.launch(_add, plain(host(), program.v.dtype), job, tasks=-(-size // run), work=work)


class _Sum(NamedTuple):
    source: Pixels
    images: int
    pixels: int
    channels: int
    runs: int
    parts: Floats  # [runs, channels]


def _sum_channels(v: Variant, job: _Sum, run: int) -> None:
    s = job.source
    sums = job.parts + run * job.channels
    places = job.images * job.pixels
    place = run * places // job.runs
    end = (run + 1) * places // job.runs
    for channel in range(job.channels):
        sums[channel] = 0
    while place < end:
        image, first = divmod(place, job.pixels)
        count = min(end - place, job.pixels - first, _STRETCH * (1 if s.channel_step == 1 else v.lanes))
        if s.channel_step == 1:
            for j in range(0, job.channels, v.lanes):
                value = splat(v, 0)
                for i in range(count):
                    value = value + load_part(v, at(s, image, first + i, j), job.channels - j)
                store_part(v, sums + j, load_part(v, sums + j, job.channels - j) + value, job.channels - j)
        else:
            for channel in range(job.channels):
                value = splat(v, 0)
                for i in range(0, count, v.lanes):
                    value = value + load_part(v, at(s, image, first + i, channel), count - i)
                sums[channel] += total(value)
        place += count


def sum_channels(program: Program, grad: View, rows: int | None = None, work: int | None = None) -> None:
    """Give the program a bias's gradient as an output. `grad` is [N, C, pixels], or has a late number of `rows`.

    Its channels or its pixels must be contiguous.
    """
    channels = grad.shape[1]
    images, count = grad.shape[::2] if rows is None else (1, _TASKS * _SHORTEST)
    parts = program.temporary((min(max(images * count // _SHORTEST, 1), _TASKS), channels))
    job = _Sum(
        source=pixels(grad),
        images=images,
        pixels=count if rows is None else rows,
        channels=channels,
        runs=parts.shape[0],
        parts=parts,
    )
    cost = math.prod(grad.shape) * COPY_WORK if work is None else work
    program.launch(_sum_channels, plain(host(), program.v.dtype), job, tasks=job.runs, work=cost)
    add_parts(program, parts, program.output("bias", (channels,)))
