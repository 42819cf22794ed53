"""Moving small matrices inside a kernel: how tiles are loaded and stored in either memory order."""

from typing import NamedTuple

from oddconv.kernels.cpu.compiler.native import Floats, Variant, address, floats_at, prefetch
from oddconv.kernels.cpu.compiler.translate import inline, routine
from oddconv.kernels.cpu.simd.vector import (
    load,
    load_first,
    load_part,
    splat,
    store,
    store_first,
    transpose_square,
)


class Pixels(NamedTuple):
    """An array as [image, pixel, channel], with steps in elements. Sparse features are one image."""

    data: Floats
    image_step: int
    pixel_step: int
    channel_step: int


@inline
def at(pixels: Pixels, image: int, pixel: int, channel: int) -> Floats:
    return pixels.data + (image * pixels.image_step + pixel * pixels.pixel_step + channel * pixels.channel_step)


@inline
def clear(v: Variant, target: Floats, count: int) -> None:
    """Zero whole vectors: the buffer must reach the end of the last."""
    for i in range(0, count, v.lanes):
        store(target + i, splat(v, 0))


@inline
def copy_row(v: Variant, source: Floats, target: Floats, count: int) -> None:
    if count < v.lanes:
        store_first(target, load_first(v, source, count), count)
        return
    i = 0
    last = count - v.lanes
    while i < last:
        store(target + i, load(v, source + i))
        i += v.lanes
    store(target + last, load(v, source + last))  # overlaps the one before, rather than being masked


@inline
def pad_row(v: Variant, source: Floats, target: Floats, count: int) -> None:
    """Copy a row into a buffer, with zeros to the end of its last vector."""
    for i in range(0, count, v.lanes):
        store(target + i, load_part(v, source + i, count - i))


@inline
def _transpose(v: Variant, source: Floats, column: int, target: Floats, step: int, rows: int, columns: int) -> None:
    """Square by square. The side whose runs are further apart is walked along them, and its next runs are asked for."""
    reads_far = abs(column) > abs(step)
    far = address(source) if reads_far else address(target)
    unit = address(source + 1) - address(source) if reads_far else address(target + 1) - address(target)
    far_step = (column if reads_far else step) * unit
    runs, length = (columns, rows) if reads_far else (rows, columns)
    for next_run in range(0, runs, v.square):
        run = min(next_run, runs - v.square)
        for next_place in range(0, length, v.square):
            place = min(next_place, length - v.square)
            i, j = (place, run) if reads_far else (run, place)
            transpose_square(v, source + (j * column + i), column, target + (i * step + j), step)
            if next_place & v.square and run + v.square < runs:
                for k in range(v.square):
                    prefetch(floats_at(v, far + (run + v.square + k) * far_step + place * unit))


@routine
def copy_matrix(
    v: Variant, source: Floats, row: int, column: int, target: Floats, step: int, rows: int, columns: int
) -> None:
    """target[i * step + j] = source[i * row + j * column]."""
    if column == 1:
        for i in range(rows):
            copy_row(v, source + i * row, target + i * step, columns)
    elif row == 1 and rows >= v.square and columns >= v.square:
        _transpose(v, source, column, target, step, rows, columns)
    else:
        for i in range(rows):
            for j in range(columns):
                target[i * step + j] = source[i * row + j * column]


@inline
def read_tile(
    v: Variant, pixels: Pixels, place: tuple[int, int, int], tile: Floats, step: int, rows: int, columns: int
) -> None:
    """Copy the rows that start at `place`, which is (image, pixel, channel), into a buffer."""
    copy_matrix(v, at(pixels, *place), pixels.pixel_step, pixels.channel_step, tile, step, rows, columns)
