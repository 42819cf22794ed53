"""Moving small matrices inside a kernel: how tiles are loaded and stored in either memory order."""

from typing import NamedTuple

from oddconv.kernels.cpu.compiler import inline, routine
from oddconv.kernels.cpu.native import Floats, Variant, address
from oddconv.kernels.cpu.vector import (
    load,
    load_first,
    load_part,
    rectify,
    splat,
    store,
    store_first,
    store_part,
    transpose_square,
)


class Pixels(NamedTuple):
    """An array as [image, pixel, channel], with steps in elements. Sparse features are one image."""

    data: Floats
    image_step: int
    pixel_step: int
    channel_step: int


class Epilogue(NamedTuple):
    """Where a convolution's sums start from, and where they go. `bias` and `residual.data` may be null."""

    bias: Floats
    residual: Pixels
    relu: int
    out: Pixels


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
    i, last = 0, count - v.lanes
    while i < last:
        store(target + i, load(v, source + i))
        i += v.lanes
    store(target + last, load(v, source + last))  # overlaps the one before, rather than being masked


@inline
def pad_row(v: Variant, source: Floats, target: Floats, count: int) -> None:
    """Copy a row into a buffer, with zeros to the end of its last vector."""
    for i in range(0, count, v.lanes):
        store(target + i, load_part(v, source + i, count - i))


@routine
def copy_matrix(
    v: Variant, source: Floats, row: int, column: int, target: Floats, step: int, rows: int, columns: int
) -> None:
    """target[i * step + j] = source[i * row + j * column]."""
    if column == 1:
        for i in range(rows):
            copy_row(v, source + i * row, target + i * step, columns)
    elif row == 1 and rows >= v.square and columns >= v.square:
        for next_i in range(0, rows, v.square):
            i = min(next_i, rows - v.square)
            for next_j in range(0, columns, v.square):
                j = min(next_j, columns - v.square)
                transpose_square(v, source + (j * column + i), column, target + (i * step + j), step)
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


@routine
def begin_sums(
    v: Variant, e: Epilogue, place: tuple[int, int, int], sums: Floats, step: int, rows: int, columns: int
) -> None:
    """Start a tile of sums from the residual and the bias."""
    clear(v, sums, rows * step)
    if address(e.residual.data):
        read_tile(v, e.residual, place, sums, step, rows, columns)
    if address(e.bias):
        for j in range(0, columns, v.lanes):
            bias = load_first(v, e.bias + (place[2] + j), columns - j)
            for i in range(rows):
                store(sums + (i * step + j), load(v, sums + (i * step + j)) + bias)


@routine
def finish_run(v: Variant, out: Floats, residual: Floats, first: int, count: int, relu: int) -> None:
    """Apply a residual and ReLU, if any, to a run of outputs that was just stored and so is still in the cache."""
    end = first + count if relu or address(residual) else first
    for i in range(first, end, v.lanes):
        value = load_part(v, out + i, end - i)
        if address(residual):
            value = value + load_part(v, residual + i, end - i)
        store_part(v, out + i, rectify(v, value) if relu else value, end - i)


@routine
def end_sums(
    v: Variant, e: Epilogue, place: tuple[int, int, int], sums: Floats, step: int, rows: int, columns: int
) -> None:
    """Apply ReLU to a tile of sums, and store it in the output's memory order."""
    if e.relu:
        for i in range(0, rows * step, v.lanes):
            store(sums + i, rectify(v, load(v, sums + i)))
    if e.out.channel_step == 1:
        copy_matrix(v, sums, step, 1, at(e.out, *place), e.out.pixel_step, rows, columns)
    else:
        copy_matrix(v, sums, 1, step, at(e.out, *place), e.out.channel_step, columns, rows)
