"""Linear interpolation of an image at deformed positions, in one to three axes, for every deformable kernel.

offset and mask -> `locate` -> a `Table` of pixels and weights [corners, tile] -> `blend` -> samples [tile, channels].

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
from oddconv.kernels.cpu.compiler.halves import typed_like
from oddconv.kernels.cpu.compiler.native import (
    Floats,
    Int32s,
    Int64s,
    Variant,
    address,
    registers,
)
from oddconv.kernels.cpu.compiler.translate import inline, routine
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.matrix import Pixels, at
from oddconv.kernels.cpu.simd.packing import pixels, reorder
from oddconv.kernels.cpu.simd.tile import round_up
from oddconv.kernels.cpu.simd.vector import (
    floor,
    fma,
    load,
    load_first,
    load_part,
    splat,
    splat_int,
    store,
    to_int,
    where,
)
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.deform import DeformProblem
from oddconv.ops.images import VAST, ImageSpec

Sampling: TypeAlias = DeformProblem | AggregateProblem

_FAR = VAST  # positions are int32; an offset this large is outside any image that we accept


class Geometry(NamedTuple):
    """Where a layer's taps sample, before the learnt offsets are added."""

    axes: Int64s  # [rank, 3]: input size, output size, stride
    displacement: Int64s  # [taps, rank]
    spread: Floats  # [taps, rank]
    zeros: Floats  # one pixel of them
    scale: float
    edge: int  # whether the border rule is "edge"
    open: int  # whether it is "open"
    taps: int
    outputs: int
    offset_channels: int  # channels in an offset group


class Sampler(NamedTuple):
    """A layer's geometry, with the image, the offsets and the mask of a call."""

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


def too_large(spec: ImageSpec) -> Declined | None:
    return Declined("needs an image below 2**30 pixels") if spec.vast_pixels else None


def fitted(v: Variant, channels: int) -> Variant:
    """Blend few channels with a short vector. A masked long one would straddle two cache lines at every corner."""
    lanes = max(1 << (channels - 1).bit_length(), 16 // v.itemsize)
    return v._replace(row_lanes=lanes) if lanes < v.lanes else v


def geometry(v: Variant, p: Sampling) -> Geometry:
    """A layer's `Geometry`, without the image's sizes, which `positions` fills in."""
    if isinstance(p, AggregateProblem):
        displacement = np.tile(p.centre(), (p.points, 1))
        spread = p.spread()
        scale = p.offset_scale
    else:
        displacement = p.window.displacements()
        spread = np.zeros_like(displacement)
        scale = 1.0
    return Geometry(
        axes=None,
        displacement=np.ascontiguousarray(displacement, np.int64),
        spread=np.ascontiguousarray(spread, v.dtype),
        zeros=np.zeros(p.channels, v.dtype),
        scale=scale,
        edge=p.border == "edge",
        open=p.border == "open",
        taps=len(spread),
        outputs=0,
        offset_channels=p.channels // p.offset_groups,
    )


def work(p: Sampling, g: Geometry) -> int:
    """The time that sampling takes, in multiply-adds."""
    return p.batch * math.prod(p.out_size) * g.taps * (p.channels + 16 * p.offset_groups) * 8


def offsets(p: Sampling, offset: View) -> tuple[Pixels, int]:
    """Describe offsets [N, points, rank, pixels], or their gradients: those of axis 0, and the step to the next."""
    if isinstance(p, AggregateProblem):
        offset = offset.flip(2)
    image_step, point_step, axis_step, pixel_step = offset.steps
    return Pixels(data=offset, image_step=image_step, pixel_step=pixel_step, channel_step=point_step), axis_step


def positions(program: Program[DeformProblem | AggregateProblem], g: Geometry) -> Sampler:
    """A `Sampler` of the operands `offset` and `mask`. It has no image, which `locate` does not need."""
    p = program.call.problem
    if len(program.call.layouts["offset"].shape) == p.window.rank + 3:
        offset = program.operand("offset", 4, halves=True)
    else:
        offset = program.operand("offset", 3, halves=True).split(1, p.offset_groups * g.taps)
    first_axis, axis_step = offsets(p, offset)
    axes = program.plan.integers([n for axis in zip(p.size, p.out_size, p.window.stride, strict=True) for n in axis])
    return Sampler(
        geometry=g._replace(axes=axes, outputs=math.prod(p.out_size)),
        image=pixels(None),
        offset=first_axis,
        axis_step=axis_step,
        mask=pixels(program.optional("mask", 3, halves=True)),
    )


def sampler(program: Program[DeformProblem | AggregateProblem], g: Geometry) -> Sampler:
    """A `Sampler` of the operands `offset`, `mask` and `x`. x is copied unless it is channels-last."""
    image = program.operand("x", 3, channels_last=True, halves=True)
    if image.steps[1] != 1:
        source = image
        image = program.temporary(image.shape, channels_last=True)
        reorder(program, source, image)
    return positions(program, g)._replace(image=pixels(image))


def table(v: Variant, tile: int) -> Table:
    """The scratch memory for tiles of this many outputs."""
    step = round_up(tile, 16)
    by_axis = v.rank * step
    by_corner = v.corners * step
    return Table(origin=by_axis, pixel=by_corner, weight=by_corner, fraction=by_axis, mask=step, step=step)


@routine
def open_table(v: Variant, g: Geometry, t: Table, first: int, count: int) -> None:
    """Start the table for `count` outputs from `first` on."""
    inner = 1
    for axis in range(v.rank - 1, -1, -1):
        size = g.axes[3 * axis + 1]
        stride = g.axes[3 * axis + 2]
        position = first // inner % size
        left = inner - first % inner
        for i in range(count):
            t.origin[axis * t.step + i] = position * stride
            left -= 1
            if left == 0:
                position = position + 1 if position + 1 < size else 0
                left = inner
        inner *= size


@inline
def _fetch(v: Variant, source: Floats, step: int, target: Floats, count: int) -> None:
    if step == 1:
        for i in range(0, count, v.lanes):
            store(target + i, load_part(v, source + i, count - i))
    else:
        for i in range(count):
            target[i] = source[i * step]


@routine
def locate(v: Variant, s: Sampler, t: Table, image: int, group: int, tap: int, first: int, count: int) -> None:
    """Fill the table for one tap of one offset group."""
    g = s.geometry
    point = group * s.geometry.taps + tap
    zero = splat(v, 0)
    one = splat(v, 1)
    far = splat(v, _FAR)
    missing = splat_int(v, -1)
    start = splat_int(v, 0)
    unit = splat_int(v, 1)
    if address(s.mask.data):
        _fetch(v, at(s.mask, image, first, point), s.mask.pixel_step, t.mask, count)
    else:
        for i in range(0, count, v.lanes):
            store(t.mask + i, one)
    for axis in range(v.rank):
        offsets = at(s.offset, image, first, point) + axis * s.axis_step
        _fetch(v, offsets, s.offset.pixel_step, t.fraction + axis * t.step, count)
    pixel = registers(start)
    weight = registers(one)
    for i in range(0, count, v.lanes):
        pixel[0], weight[0] = start, load(v, t.mask + i)
        for axis in range(v.rank):
            size = splat_int(v, g.axes[3 * axis])
            cell = axis * t.step + i
            shift = (load(v, t.fraction + cell) + splat(v, g.spread[tap * v.rank + axis])) * splat(v, g.scale)
            near = (shift < far) & (shift >= zero - far)  # false for NaN
            shift = where(near, shift, zero)
            fraction = shift - floor(shift)
            low = load(v, t.origin + cell) + splat_int(v, g.displacement[tap * v.rank + axis]) + to_int(floor(shift))
            high = low + unit
            if g.edge:
                near = near & (low >= start) & (low < size)
                high = where(high < size, high, low)
            if g.open:
                near = near & ((low >= start) | (zero < fraction))
            has_low, has_high = near & (low >= start) & (low < size), near & (high >= start) & (high < size)
            store(t.fraction + cell, fraction)
            for corner in range(1 << axis):
                row = pixel[corner] * size
                inside = pixel[corner] >= start
                other = corner + (1 << axis)
                pixel[corner] = where(inside & has_low, row + low, missing)
                pixel[other] = where(inside & has_high, row + high, missing)
                weight[corner], weight[other] = weight[corner] * (one - fraction), weight[corner] * fraction
        for corner in range(v.corners):
            store(t.pixel + (corner * t.step + i), pixel[corner])
            store(t.weight + (corner * t.step + i), weight[corner])


@inline
def corner_row(s: Sampler, t: Table, corner: int, i: int, plane: Floats) -> Floats:
    pixel = t.pixel[corner * t.step + i]
    zeros: Floats = typed_like(plane, s.geometry.zeros)
    return plane + pixel * s.image.pixel_step if pixel >= 0 else zeros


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
    rows = registers(plane)
    weights = registers(splat(v, 0))
    values = registers(splat(v, 0))
    whole = channels & -v.lanes
    # With registers of 16 bytes a step takes a cache line, so that loads pair up and the sums do not wait in turn.
    by_lines = v.lanes * v.itemsize == 16 and not v.row_lanes
    for i in range(count):
        for corner in range(v.corners):
            rows[corner] = corner_row(s, t, corner, i, plane)
            weights[corner] = splat(v, t.weight[corner * t.step + i])
        row = target + i * step
        j = 0
        while by_lines and j + v.line <= whole:
            for u in range(v.line // v.lanes):
                values[u] = _mix(v, rows, weights, j + u * v.lanes)
            for u in range(v.line // v.lanes if v.depthwise else 0):
                values[u] = fma(values[u], load(v, scale + (j + u * v.lanes)), load(v, row + (j + u * v.lanes)))
            for u in range(v.line // v.lanes):
                store(row + (j + u * v.lanes), values[u])
            j += v.line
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
