"""Operands on their way into a kernel: their description, changes of memory order, and packed weights."""

import math
from typing import NamedTuple

import numpy as np

from oddconv.kernels.cpu.compiler.native import Floats, Variant
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear, copy_matrix, read_tile
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.ops.checks import Array

COPY_WORK = 16  # multiply-adds in the time that it takes to move one element through memory
_TILE_ROWS, _TILE_COLUMNS = 256, 64


def pixels(image: View | None) -> Pixels:
    """Describe [N, C, pixels], or [rows, C] as one image."""
    if image is None:
        return Pixels(data=None, image_step=0, pixel_step=0, channel_step=0)
    if len(image.shape) == 2:
        return Pixels(data=image, image_step=0, pixel_step=image.steps[0], channel_step=image.steps[1])
    return Pixels(data=image, image_step=image.steps[0], pixel_step=image.steps[2], channel_step=image.steps[1])


class _Reorder(NamedTuple):
    source: Pixels
    target: Pixels
    rows: int
    columns: int


def _reorder(v: Variant, job: _Reorder, index: int) -> None:
    down, across = -(-job.rows // _TILE_ROWS), -(-job.columns // _TILE_COLUMNS)
    place = index // across // down, index // across % down * _TILE_ROWS, index % across * _TILE_COLUMNS
    rows, columns = min(_TILE_ROWS, job.rows - place[1]), min(_TILE_COLUMNS, job.columns - place[2])
    read_tile(v, job.source, place, at(job.target, *place), job.target.pixel_step, rows, columns)


def reorder(program: Program, source: View, target: View) -> None:
    """Copy [N, C, pixels] into a dense array of either memory order."""
    if target.steps[1] != 1:
        source, target = source.transpose(0, 2, 1), target.transpose(0, 2, 1)
    batch, columns, rows = source.shape
    program.launch(
        _reorder,
        plain(host(), program.v.dtype),
        _Reorder(source=pixels(source), target=pixels(target), rows=rows, columns=columns),
        tasks=batch * -(-rows // _TILE_ROWS) * -(-columns // _TILE_COLUMNS),
        work=math.prod(source.shape) * COPY_WORK,
    )


def in_order(program: Program, name: str, channels_last: bool) -> View:
    """An operand as dense [N, C, pixels] in one memory order, copied if it is not that already."""
    image = program.operand(name, 3, channels_last=channels_last)
    if image.is_dense(channels_last):
        return View.dense(image.start, image.shape, image.itemsize, channels_last)
    copy = program.temporary(image.shape, channels_last)
    reorder(program, image, copy)
    return copy


class _Pack(NamedTuple):
    weight: Floats
    group_step: int
    tap_step: int
    depth_step: int
    column_step: int
    taps: int
    depth: int
    columns: int
    width: int
    packed: Floats


def _pack(v: Variant, job: _Pack, index: int) -> None:
    group, panel = divmod(index, -(-job.columns // job.width))
    source = job.weight + (group * job.group_step + panel * job.width * job.column_step)
    tap_size, columns = job.depth * job.width, min(job.width, job.columns - panel * job.width)
    target = job.packed + index * job.taps * tap_size
    if columns < job.width:
        clear(v, target, job.taps * tap_size)
    if job.tap_step == 1 and job.taps >= v.square:
        for k in range(job.depth):
            copy_matrix(
                v, source + k * job.depth_step, 1, job.column_step, target + k * job.width, tap_size, job.taps, columns
            )
    else:
        for tap in range(job.taps):
            start, end = source + tap * job.tap_step, target + tap * tap_size
            copy_matrix(v, start, job.depth_step, job.column_step, end, job.width, job.depth, columns)


def pack(program: Program, weight: View, packed: View) -> None:
    """[groups, taps, depth, columns] as panels for the tile product: [groups, panels, taps, depth, width]."""
    groups, panels, taps, depth, width = packed.shape
    job = _Pack(
        weight=weight,
        group_step=weight.steps[0],
        tap_step=weight.steps[1],
        depth_step=weight.steps[2],
        column_step=weight.steps[3],
        taps=taps,
        depth=depth,
        columns=weight.shape[3],
        width=width,
        packed=packed,
    )
    work = math.prod(packed.shape) * COPY_WORK
    program.launch(_pack, plain(host(), program.v.dtype), job, tasks=groups * panels, work=work)


def by_tap(program: Program, weight: View, packed: View) -> None:
    """A depthwise weight [channels, taps] as `packed` [taps, channels to a whole number of vectors]."""
    (channels, taps), (channel_step, tap_step) = weight.shape, weight.steps
    as_groups = View(weight.start, (1, 1, taps, channels), (0, 0, tap_step, channel_step), weight.itemsize)
    pack(program, as_groups, View.dense(packed.start, (1, 1, 1, *packed.shape), packed.itemsize))


def summed(parts: Array) -> Array:
    """The sum over the first axis, in order."""
    if len(parts) < 2:
        return np.asarray(parts[0] if len(parts) else parts.sum(0))
    total: Array = np.add(parts[0], parts[1], out=buffers.empty(parts.shape[1:], parts.dtype))
    for part in parts[2:]:
        total += part
    return total


def channel_sums(image: Array, dtype: str) -> Array:
    """The sum of [N, C, *size] over all but its channels: the gradient of a bias."""
    flat = image.astype(dtype, copy=False).reshape(*image.shape[:2], math.prod(image.shape[2:]))
    if flat.strides[2] == flat.itemsize:
        return np.asarray(flat.sum(2).sum(0))
    run = max(math.isqrt(flat.shape[2]), 1)  # NumPy sums a slow axis in order, so go in two short steps
    whole = flat.shape[2] // run * run
    runs = flat[:, :, :whole].reshape(*flat.shape[:2], run, whole // run)
    return np.asarray((runs.sum(2).sum(2) + flat[:, :, whole:].sum(2)).sum(0))
