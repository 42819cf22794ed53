"""What the attention kernels share: from a list of locations to the pixels and weights of their corners.

`fetch` copies (x, y) in 0..1 and the attention weights into a thread's `Samples`. `locate` then fills its `pixel` and
`weight`, each [4 corners, samples], with vectors along the samples. A pixel counts through all levels, end to end.
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.sizes import Size, equal, least
from oddconv.dispatch.binding import Call, Operands
from oddconv.kernels.cpu.compiler.halves import typed_like
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Int64s, Variant, registers
from oddconv.kernels.cpu.compiler.translate import inline, routine
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.tile import plain, round_up
from oddconv.kernels.cpu.simd.vector import (
    deinterleave,
    floor,
    fma,
    load,
    splat,
    splat_int,
    store,
    to_float,
    to_int,
    where,
)
from oddconv.ops.attention import AttentionProblem
from oddconv.ops.images import VAST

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
    v = plain(host(), spec.dtype, phases=2)
    if isinstance(spec.channels, Size):
        return v._replace(vectors=2)
    if spec.channels % (4 * v.lanes) == 0:
        return v._replace(vectors=4)  # finding a corner takes more instructions than two vectors' sums
    lanes = min(max(1 << (spec.channels - 1).bit_length(), 4), v.lanes)
    return v._replace(lanes=lanes, vectors=2 if spec.channels >= 2 * lanes else 1)


def rows(program: Program[AttentionProblem], name: str) -> Rows:
    """Describe the operand `name` as [image, row, contiguous rest]."""
    view = program.operand(name, 3, unit_step=True, halves=True)
    return Rows(data=view, image_step=view.steps[0], step=view.steps[1])


class _Levels(NamedTuple):
    shapes: Int64s  # [level_count, 2]
    level_count: int
    table: Int64s  # [level_count, 3]
    summary: Int64s  # the pixels of all levels, and the shortest side
    zeros: Floats
    zero_count: int


def _list_levels(v: Variant, job: _Levels, index: int) -> None:
    """Fill in the level table, and clear the head of zeros. Sizes are clipped so that no sum overflows."""
    start = 0
    shortest = VAST
    for level in range(job.level_count):
        height = max(min(job.shapes[2 * level], VAST), 0)
        width = max(min(job.shapes[2 * level + 1], VAST), 0)
        job.table[3 * level] = height
        job.table[3 * level + 1] = width
        job.table[3 * level + 2] = start
        start = min(start + height * width, VAST * VAST)
        shortest = min(shortest, height, width)
    job.summary[0] = start
    job.summary[1] = shortest
    for i in range(job.zero_count):
        job.zeros[i] = 0


def _checked_levels(program: Program[AttentionProblem]) -> _Levels:
    """Record the making of the level table, and the check that the levels are just the pixels of `value`."""
    p = program.call.problem
    plan = program.plan
    shapes = View.dense(program.late("shapes"), (p.levels, 2), "int64")
    zero_count = least(p.batch, 1) * p.channels
    job = _Levels(
        shapes=shapes,
        level_count=p.levels,
        table=plan.temporary((p.levels, 3), "int64"),
        summary=plan.temporary((2,), "int64"),
        zeros=program.temporary((zero_count,)),
        zero_count=zero_count,
    )
    plan.require(p.pixels < VAST, "value must have fewer than 2**30 pixels, got {}", p.pixels)
    plan.launch(_list_levels, Variant(program.v.dtype), job, tasks=1, work=0)
    total = plan.read(job.summary)
    shortest = plan.read(job.summary, 1)
    shown = 0 if isinstance(p.levels, Size) else p.levels
    name = f"shapes [{', '.join(['({}, {})'] * shown)}]" if shown else "shapes"
    plan.require(
        equal(total, p.pixels) & (shortest > 0),
        name + " must be positive sizes (H, W) with as many pixels as value, which has {}; they have {}",
        *[plan.read(shapes, i) for i in range(2 * shown)],
        p.pixels,
        total,
    )
    return job


def source(program: Program[AttentionProblem]) -> Source:
    """Describe the locations, the weights and the levels. Each call must pass `shapes`, as `shapes_of` gives them."""
    p = program.call.problem
    levels = _checked_levels(program)
    return Source(
        locations=rows(program, "locations"),
        weights=rows(program, "weights"),
        levels=levels.table,
        level_count=p.levels,
        heads=p.heads,
        points=p.points,
        channels=p.channels,
        queries=p.queries,
        zeros=levels.zeros,
    )


def shapes_of(call: Call[AttentionProblem], operands: Operands) -> Array:
    """The levels' sizes in one call, as contiguous int64."""
    return np.array(call.frame.native(operands["shapes"]), np.int64, order="C")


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
    number = 0
    for first in range(0, t.step, s.points):
        level = s.levels + 3 * (first_level + number)
        for i in range(first, min(first + s.points, t.step)):
            t.height[i], t.width[i], t.start[i] = level[0], level[1], level[2]
        number = number + 1 if number + 1 < level_count else 0


@inline
def fetch(v: Variant, s: Source, t: Samples, image: int, query: int, first: int, count: int, place: int) -> None:
    """Put `count` of a query's samples at a place in the list."""
    locations = row_at(s.locations, image, query) + 2 * first
    weights = row_at(s.weights, image, query) + first
    pair = registers(splat(v, 0))
    whole = count & -v.lanes
    for i in range(0, whole, v.lanes):
        pair[0] = load(v, locations + 2 * i)
        pair[1] = load(v, locations + (2 * i + v.lanes))
        deinterleave(v, pair)
        store(t.x + (place + i), pair[0])
        store(t.y + (place + i), pair[1])
        store(t.scale + (place + i), load(v, weights + i))
    for i in range(whole, count):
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
