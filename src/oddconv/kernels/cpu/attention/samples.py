"""What the attention kernels share: from a list of locations to the pixels and weights of their corners.

`fetch` copies (x, y) in 0..1 and the attention weights into a thread's `Samples`. `locate` then fills its `pixel` and
`weight`, each [4 corners, samples], with vectors along the samples. A pixel counts through all levels, end to end.
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Call, Operands
from oddconv.kernels.cpu.compiler.halves import typed_like
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Int64s, Variant
from oddconv.kernels.cpu.compiler.translate import inline, routine
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.simd.tile import plain, round_up
from oddconv.kernels.cpu.simd.vector import floor, fma, load, splat, splat_int, store, to_float, to_int, where
from oddconv.ops.attention import AttentionProblem, level_table

CORNERS = 4  # bit 0 of a corner is its side along x, and bit 1 along y
QUERIES = 16  # in a task, at most


class Rows(NamedTuple):
    """An operand as [image, pixel or query, the rest], with the rest contiguous."""

    data: Floats
    image_step: int
    step: int


class Source(NamedTuple):
    locations: Rows
    weights: Rows
    levels: Int64s  # [level_count, 3]: height, width, first pixel
    level_count: int
    heads: int
    points: int
    channels: int
    queries: int
    zeros: Floats  # a head of them


class Samples(NamedTuple):
    """Rows of `step` entries, one for each sample. `locate` turns `x` and `y` into the positions' fractions."""

    x: Floats
    y: Floats
    scale: Floats
    height: Int32s
    width: Int32s
    start: Int32s
    pixel: Int32s  # [CORNERS], -1 outside the level
    weight: Floats  # [CORNERS], times the scale
    step: int


def variant(spec: AttentionProblem) -> Variant:
    """A narrow head gets short vectors, and a wide one several at a time."""
    v = plain(host(), spec.dtype)
    lanes = min(max(1 << (spec.channels - 1).bit_length(), 4), v.lanes)
    return v._replace(lanes=lanes, vectors=2 if spec.channels >= 2 * lanes else 1)


def rows(program: Program[AttentionProblem], name: str) -> Rows:
    """Describe the operand `name` as [image, row, contiguous rest]."""
    view = program.operand(name, 3, unit_step=True, halves=True)
    return Rows(data=view, image_step=view.steps[0], step=view.steps[1])


def source(program: Program[AttentionProblem]) -> Source:
    """Describe the locations and the weights. Each call must pass the level table as `levels`."""
    p = program.call.problem
    return Source(
        locations=rows(program, "locations"),
        weights=rows(program, "weights"),
        levels=program.late("levels"),
        level_count=p.levels,
        heads=p.heads,
        points=p.points,
        channels=p.channels,
        queries=p.queries,
        zeros=np.zeros(p.channels, program.v.dtype),
    )


def levels_of(call: Call[AttentionProblem], operands: Operands) -> Array:
    """The level table [levels, 3] of one call: height, width and first pixel."""
    return np.array(level_table(operands["shapes"].tolist(), call.problem.pixels), np.int64)


def samples(count: int) -> Samples:
    """The sizes of the scratch buffers for `count` samples."""
    step = round_up(count, 16)
    return Samples(
        x=step,
        y=step,
        scale=step,
        height=step,
        width=step,
        start=step,
        pixel=CORNERS * step,
        weight=CORNERS * step,
        step=step,
    )


@inline
def row_at(rows: Rows, image: int, row: int) -> Floats:
    return rows.data + (image * rows.image_step + row * rows.step)


@routine
def set_levels(s: Source, t: Samples, first_level: int, level_count: int) -> None:
    """Give the samples these levels in turn, each for a run of points."""
    for i in range(t.step):
        level = s.levels + 3 * (first_level + i // s.points % level_count)
        t.height[i], t.width[i], t.start[i] = level[0], level[1], level[2]


@inline
def fetch(s: Source, t: Samples, image: int, query: int, first: int, count: int, place: int) -> None:
    """Put `count` of a query's samples at a place in the list."""
    locations = row_at(s.locations, image, query) + 2 * first
    weights = row_at(s.weights, image, query) + first
    for i in range(count):
        t.x[place + i], t.y[place + i], t.scale[place + i] = locations[2 * i], locations[2 * i + 1], weights[i]


@routine
def locate(v: Variant, t: Samples, count: int) -> None:
    """Compute the four corner pixels and bilinear weights of the first `count` samples."""
    zero = splat(v, 0)
    one = splat(v, 1)
    none = splat_int(v, -1)
    first = splat_int(v, 0)
    unit = splat_int(v, 1)
    for i in range(0, count, v.lanes):
        height = load(v, t.height + i)
        width = load(v, t.width + i)
        scale = load(v, t.scale + i)
        x = fma(load(v, t.x + i), to_float(v, width), splat(v, -0.5))
        y = fma(load(v, t.y + i), to_float(v, height), splat(v, -0.5))
        near = (x >= zero - one) & (x < to_float(v, width)) & (y >= zero - one) & (y < to_float(v, height))
        x, y = where(near, x, zero), where(near, y, zero)  # which also drops NaN
        left = to_int(floor(x))
        top = to_int(floor(y))
        across = x - floor(x)
        down = y - floor(y)
        store(t.x + i, across)
        store(t.y + i, down)
        for corner in range(CORNERS):
            column, row = left + unit if corner & 1 else left, top + unit if corner & 2 else top
            inside = near & (column >= first) & (column < width) & (row >= first) & (row < height)
            share = (across if corner & 1 else one - across) * (down if corner & 2 else one - down)
            store(t.pixel + (corner * t.step + i), where(inside, load(v, t.start + i) + row * width + column, none))
            store(t.weight + (corner * t.step + i), share * scale)


@inline
def corner_row(s: Source, t: Samples, cell: int, head: Floats, step: int) -> Floats:
    """A pointer to one head's channels at a sample's corner.

    A corner outside reads zeros: weight 0 on a real pixel would let NaN in.
    """
    zeros: Floats = typed_like(head, s.zeros)
    return head + t.pixel[cell] * step if t.pixel[cell] >= 0 else zeros
