"""Reading an image between its pixels: shared by every deformable kernel, in one to three axes.

For a tile of outputs and one tap, `locate` fills a table with each corner's pixel and weight, vectorised over
the outputs. All channels of an offset group share it. The image is channels-last, so `blend` reads a corner
with vector loads. A corner outside the image reads a row of zeros: weight 0 on a real pixel would let NaN in.

A position is an integer, `o * stride + displacement[tap]`, plus a float, `(offset + spread[tap]) * scale`.
Keeping them apart keeps the fraction exact however large the image is.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from oddconv.dispatch.kernel import Declined
from oddconv.kernels.cpu.arrays import in_order, pixels, steps, working
from oddconv.kernels.cpu.compiler import inline, routine
from oddconv.kernels.cpu.matrix import Pixels, at
from oddconv.kernels.cpu.native import Floats, Int32s, Int64s, Variant, address, floats_at, int32s_at, registers
from oddconv.kernels.cpu.tile import round_up
from oddconv.kernels.cpu.vector import floor, fma, load, load_first, splat, splat_int, store, to_int, where
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.checks import Array
from oddconv.ops.deform import DeformProblem

Sampling: TypeAlias = DeformProblem | AggregateProblem

_FAR = 2**30  # positions are int32; an offset this large is outside any image that we accept


class Geometry(NamedTuple):
    axes: Int64s  # [rank, 3]: input size, output size, stride
    displacement: Int64s  # [taps, rank]
    spread: Floats  # [taps, rank]
    zeros: Floats  # one pixel of them
    scale: float
    edge: int  # OpenVINO's border rule
    taps: int
    outputs: int
    offset_channels: int  # channels in an offset group


class Sampler(NamedTuple):
    geometry: Geometry
    image: Pixels
    offset: Pixels  # of axis 0; its channels are (offset group, tap)
    axis_step: int
    mask: Pixels


class Table(NamedTuple):
    """Rows of `step` entries, one entry for each output of a tile. Bit `a` of a corner is its side on axis `a`."""

    origin: Int32s  # [rank]
    pixel: Int32s  # [corners], -1 outside the image
    weight: Floats  # [corners], times the mask
    fraction: Floats  # [rank]
    mask: Floats  # [1]
    step: int


def too_large(p: Sampling) -> Declined | None:
    reach = max(map(sum, zip(p.size, p.window.pad_begin, p.window.pad_end, strict=True)))
    if max(reach, math.prod(p.size)) >= _FAR:
        return Declined(f"needs an image below 2**30 pixels, got {p.size}")
    return None


def fitted(v: Variant, channels: int) -> Variant:
    """Blend few channels with a short vector. A masked long one would straddle two cache lines at every corner."""
    lanes = max(1 << (channels - 1).bit_length(), 16 // v.itemsize)
    return v._replace(row_lanes=lanes) if lanes < v.lanes else v


def geometry(v: Variant, p: Sampling) -> Geometry:
    if isinstance(p, AggregateProblem):
        spread, scale, edge = p.spread(), p.offset_scale, False
        displacement = np.tile(p.centre(), (p.points, 1))
    else:
        displacement, scale, edge = p.window.displacements(), 1.0, p.border == "edge"
        spread = np.zeros_like(displacement)
    return Geometry(
        np.array(list(zip(p.size, p.out_size, p.window.stride, strict=True)), np.int64),
        np.ascontiguousarray(displacement, np.int64),
        np.ascontiguousarray(spread, v.dtype),
        np.zeros(p.channels, v.dtype),
        scale,
        edge,
        len(spread),
        math.prod(p.out_size),
        p.channels // p.offset_groups,
    )


def work(p: Sampling, g: Geometry) -> int:
    """The time that sampling takes, in multiply-adds."""
    return p.batch * g.outputs * g.taps * (p.channels + 16 * p.offset_groups) * 8


def offsets(p: Sampling, g: Geometry, offset: Array) -> tuple[Pixels, int]:
    """Describe offsets, or their gradients: those of axis 0, and the step to the next axis."""
    offset = offset.reshape(len(offset), p.offset_groups * g.taps, p.window.rank, g.outputs)
    if isinstance(p, AggregateProblem):
        offset = offset[:, :, ::-1]
    image_step, point_step, axis_step, pixel_step = steps(offset)
    return Pixels(offset, image_step, pixel_step, point_step), axis_step


def sampler(v: Variant, p: Sampling, g: Geometry, x: Array, offset: Array, mask: Array | None) -> Sampler:
    image = pixels(v, x)
    if image.channel_step != 1:
        image = pixels(v, in_order(v, image.data, channels_last=True))
    return Sampler(g, image, *offsets(p, g, working(v, offset)), pixels(v, mask))


def table_bytes(v: Variant, tile: int) -> int:
    return round_up(tile, 16) * ((v.rank + v.corners) * (4 + v.itemsize) + v.itemsize)


@routine
def open_table(v: Variant, g: Geometry, scratch: int, first: int, count: int) -> tuple[Table, int]:
    """Lay a table out for `count` outputs from `first` on. Also returns the address after it."""
    step = (count + 15) // 16 * 16
    origin = int32s_at(scratch)
    pixel = origin + v.rank * step
    weight = floats_at(v, address(pixel + v.corners * step))
    mask = weight + (v.corners + v.rank) * step
    inner = 1
    for axis in range(v.rank - 1, -1, -1):
        size, stride = g.axes[3 * axis + 1], g.axes[3 * axis + 2]
        position, left = first // inner % size, inner - first % inner
        for i in range(count):
            origin[axis * step + i] = position * stride
            left -= 1
            if left == 0:
                position, left = position + 1 if position + 1 < size else 0, inner
        inner *= size
    return Table(origin, pixel, weight, weight + v.corners * step, mask, step), address(mask + step)


@inline
def _fetch(v: Variant, source: Floats, step: int, target: Floats, count: int) -> None:
    if step == 1:
        for i in range(0, count, v.lanes):
            store(target + i, load_first(v, source + i, count - i))
    else:
        for i in range(count):
            target[i] = source[i * step]


@routine
def locate(v: Variant, s: Sampler, t: Table, image: int, group: int, tap: int, first: int, count: int) -> None:
    """Fill the table for one tap of one offset group."""
    g, point = s.geometry, group * s.geometry.taps + tap
    zero, one, far, missing = splat(v, 0), splat(v, 1), splat(v, _FAR), splat_int(v, -1)
    start, unit = splat_int(v, 0), splat_int(v, 1)
    if address(s.mask.data):
        _fetch(v, at(s.mask, image, first, point), s.mask.pixel_step, t.mask, count)
    else:
        for i in range(0, count, v.lanes):
            store(t.mask + i, one)
    for axis in range(v.rank):
        offsets = at(s.offset, image, first, point) + axis * s.axis_step
        _fetch(v, offsets, s.offset.pixel_step, t.fraction + axis * t.step, count)
    pixel, weight = registers(start), registers(one)
    for i in range(0, count, v.lanes):
        pixel[0], weight[0] = start, load(v, t.mask + i)
        for axis in range(v.rank):
            size, cell = splat_int(v, g.axes[3 * axis]), axis * t.step + i
            shift = (load(v, t.fraction + cell) + splat(v, g.spread[tap * v.rank + axis])) * splat(v, g.scale)
            near = (shift < far) & (shift >= zero - far)  # false for NaN
            shift = where(near, shift, zero)
            fraction = shift - floor(shift)
            low = load(v, t.origin + cell) + splat_int(v, g.displacement[tap * v.rank + axis]) + to_int(floor(shift))
            high = low + unit
            if g.edge:
                near, high = near & (low >= start) & (low < size), where(high < size, high, low)
            has_low, has_high = near & (low >= start) & (low < size), near & (high >= start) & (high < size)
            store(t.fraction + cell, fraction)
            for corner in range(1 << axis):
                row, inside, other = pixel[corner] * size, pixel[corner] >= start, corner + (1 << axis)
                pixel[corner] = where(inside & has_low, row + low, missing)
                pixel[other] = where(inside & has_high, row + high, missing)
                weight[corner], weight[other] = weight[corner] * (one - fraction), weight[corner] * fraction
        for corner in range(v.corners):
            store(t.pixel + (corner * t.step + i), pixel[corner])
            store(t.weight + (corner * t.step + i), weight[corner])


@inline
def corner_row(t: Table, corner: int, i: int, plane: Floats, step: int, outside: Floats) -> Floats:
    pixel = t.pixel[corner * t.step + i]
    return plane + pixel * step if pixel >= 0 else outside


@inline
def _mix(v: Variant, rows: Any, weights: Any, j: int) -> Any:
    value = weights[0] * load(v, rows[0] + j)
    for corner in range(1, v.corners):
        value = fma(weights[corner], load(v, rows[corner] + j), value)
    return value


@inline
def blend(
    v: Variant, s: Sampler, t: Table, plane: Floats, channels: int, count: int, target: Floats, step: int, scale: Floats
) -> None:
    """Write each output's sample of `channels` channels as a row of `target`, in whole vectors.

    A depthwise variant multiplies the sample by `scale` and adds it to the row instead.
    """
    rows, weights = registers(plane), registers(splat(v, 0))
    whole = channels & -v.lanes
    for i in range(count):
        for corner in range(v.corners):
            rows[corner] = corner_row(t, corner, i, plane, s.image.pixel_step, s.geometry.zeros)
            weights[corner] = splat(v, t.weight[corner * t.step + i])
        row, j = target + i * step, 0
        while j < whole:
            value = _mix(v, rows, weights, j)
            store(row + j, fma(value, load(v, scale + j), load(v, row + j)) if v.depthwise else value)
            j += v.lanes
        if j < channels:
            value = splat(v, 0)
            for corner in range(v.corners):
                value = fma(weights[corner], load_first(v, rows[corner] + j, channels - j), value)
            if v.depthwise:
                value = fma(value, load_first(v, scale + j, channels - j), load(v, row + j))
            store(row + j, value)
