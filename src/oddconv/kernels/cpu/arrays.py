"""NumPy arrays on their way into a kernel: dtypes, steps, changes of memory order, and packed weights."""

import math
from typing import NamedTuple

import numpy as np

from oddconv.kernels.buffers import aligned
from oddconv.kernels.cpu.machine import host
from oddconv.kernels.cpu.matrix import Epilogue, Pixels, at, clear, copy_matrix, read_tile
from oddconv.kernels.cpu.native import Floats, Variant
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import plain
from oddconv.ops.checks import Array, Shape

COPY_WORK = 16  # multiply-adds in the time that it takes to move one element through memory
NO_PIXELS = Pixels(None, 0, 0, 0)


def working(v: Variant, array: Array) -> Array:
    """The array in the kernel's dtype, so that its strides are whole elements. A copy only if needed."""
    return array if array.dtype == v.dtype and array.flags.aligned else array.astype(v.dtype)


def contiguous(v: Variant, array: Array | None) -> Array | None:
    return None if array is None else np.ascontiguousarray(working(v, array))


def steps(array: Array) -> list[int]:
    """Strides in elements. An axis of one element counts as contiguous."""
    size = array.itemsize
    return [stride // size if n > 1 else 1 for n, stride in zip(array.shape, array.strides, strict=True)]


def new_image(v: Variant, shape: Shape, channels_last: bool) -> Array:
    """An uninitialised [N, C, *size] array in either memory order."""
    if channels_last:
        return aligned((shape[0], *shape[2:], shape[1]), v.dtype).transpose(0, -1, *range(1, len(shape) - 1))
    return aligned(shape, v.dtype)


def pixels(v: Variant, image: Array | None) -> Pixels:
    """Describe [N, C, *size]. It is copied only if its spatial axes cannot be walked with one step."""
    if image is None:
        return NO_PIXELS
    flat = working(v, image).reshape(*image.shape[:2], math.prod(image.shape[2:]))
    image_step, channel_step, pixel_step = steps(flat)
    return Pixels(flat, image_step, pixel_step, channel_step)


def row_major(v: Variant, features: Array) -> Pixels:
    """Describe [rows, C] as one image. It is copied only if a row is not contiguous."""
    features = working(v, features)
    if steps(features)[1] != 1:
        features = np.ascontiguousarray(features)
    return Pixels(features, 0, steps(features)[0], 1)


def channel_sums(v: Variant, image: Array) -> Array:
    """The sum of [N, C, *size] over all but its channels: the gradient of a bias."""
    flat = pixels(v, image).data
    if steps(flat)[2] == 1:
        return np.asarray(flat.sum(2).sum(0))
    run = max(math.isqrt(flat.shape[2]), 1)  # NumPy sums a slow axis in order, so go in two short steps
    whole = flat.shape[2] // run * run
    runs = flat[:, :, :whole].reshape(*flat.shape[:2], run, whole // run)
    return np.asarray((runs.sum(2).sum(2) + flat[:, :, whole:].sum(2)).sum(0))


def epilogue(v: Variant, out: Array, bias: Array | None, residual: Array | None, relu: bool) -> Epilogue:
    """For an output [N, C, *size]."""
    return Epilogue(contiguous(v, bias), pixels(v, residual), relu, pixels(v, out))


class _Reorder(NamedTuple):
    source: Pixels
    target: Pixels
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int


def _reorder(v: Variant, job: _Reorder, index: int, scratch: int) -> None:
    down, across = -(-job.rows // job.tile_rows), -(-job.columns // job.tile_columns)
    place = index // across // down, index // across % down * job.tile_rows, index % across * job.tile_columns
    rows, columns = min(job.tile_rows, job.rows - place[1]), min(job.tile_columns, job.columns - place[2])
    read_tile(v, job.source, place, at(job.target, *place), job.target.pixel_step, rows, columns)


def in_order(v: Variant, image: Array, channels_last: bool) -> Array:
    """[N, C, *size] packed densely in one memory order; the array itself if it already is."""
    image = working(v, image)
    if (image.transpose(0, *range(2, image.ndim), 1) if channels_last else image).flags.c_contiguous:
        return image
    out = new_image(v, image.shape, channels_last)
    source, target = pixels(v, image), pixels(v, out)
    batch, columns, rows = source.data.shape
    if not channels_last:
        source, target = (Pixels(p.data, p.image_step, p.channel_step, p.pixel_step) for p in (source, target))
        rows, columns = columns, rows
    tile_rows, tile_columns = 256, 64
    tasks = batch * -(-rows // tile_rows) * -(-columns // tile_columns)
    job = _Reorder(source, target, rows, columns, tile_rows, tile_columns)
    launch(_reorder, plain(host(), v.dtype), job, tasks, image.size * COPY_WORK)
    return out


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


def _pack(v: Variant, job: _Pack, index: int, scratch: int) -> None:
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


def pack(v: Variant, weight: Array) -> Array:
    """[groups, taps, depth, columns] as panels for the tile product: [groups, panels, taps, depth, v.width]."""
    weight = working(v, weight)
    groups, taps, depth, columns = weight.shape
    panels = -(-columns // v.width)
    packed = aligned((groups, panels, taps, depth, v.width), v.dtype)
    group_step, tap_step, depth_step, column_step = steps(weight)
    job = _Pack(weight, group_step, tap_step, depth_step, column_step, taps, depth, columns, v.width, packed)
    launch(_pack, plain(host(), v.dtype), job, groups * panels, packed.size * COPY_WORK)
    return packed
