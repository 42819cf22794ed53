"""Operands on their way into a kernel: their description, changes of memory order, and packed weights."""

import math
from typing import NamedTuple

from oddconv.kernels.cpu.compiler.native import Floats, Variant
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear, copy_matrix, read_tile
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import as_factor, load, store

COPY_WORK = 16  # multiply-adds in the time that it takes to move one element through memory
_TILE_ROWS = 256
_TILE_COLUMNS = 64
_PACKED_RUN = 16
_STAGED_ROWS = 128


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
    copy(program.plan, program.v.dtype, source, target)


def copy(plan: Plan, dtype: str, source: View, target: View) -> None:
    """Record a copy between views with three axes, by way of `dtype`. The target's second or third is contiguous."""
    if target.steps[1] != 1:
        source, target = source.transpose(0, 2, 1), target.transpose(0, 2, 1)
    batch, columns, rows = source.shape
    plan.launch(
        _reorder,
        plain(host(), dtype),
        _Reorder(source=pixels(source), target=pixels(target), rows=rows, columns=columns),
        tasks=batch * -(-rows // _TILE_ROWS) * -(-columns // _TILE_COLUMNS),
        work=math.prod(source.shape) * COPY_WORK,
    )


def in_order(program: Program, name: str, channels_last: bool, halves: bool = False) -> View:
    """An operand as dense [N, C, pixels] in one memory order, copied if it is not that already."""
    image = program.operand(name, 3, channels_last=channels_last, halves=halves)
    if image.is_dense(channels_last):
        return View.dense(image.start, image.shape, image.dtype, channels_last)
    ordered = program.temporary(image.shape, channels_last)
    reorder(program, image, ordered)
    return ordered


def in_either_order(program: Program, name: str) -> View:
    """An operand as [N, C, pixels], whose channels or pixels are contiguous. It may be of a half type."""
    image = program.operand(name, 3, halves=True)
    return image if 1 in image.steps[1:] else in_order(program, name, channels_last=False, halves=True)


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
    run: int  # of the depth, in a task
    staged: int
    packed: Floats


class _Stage(NamedTuple):
    rows: Floats  # [run, taps, width]


def _pack(v: Variant, job: _Pack, index: int, stage: _Stage) -> None:
    """Where the weight's own order is by depth and then tap, it is transposed in that order, and then dealt out."""
    panel, run = divmod(index, -(-job.depth // job.run))
    group, column = divmod(panel, -(-job.columns // job.width))
    first = run * job.run
    width = job.width
    tap_size = (job.depth >> v.paired) * job.width
    source = job.weight + (group * job.group_step + column * width * job.column_step + first * job.depth_step)
    count = min(job.run, job.depth - first)
    columns = min(width, job.columns - column * width)
    packed = job.packed + (panel * job.taps * tap_size + (first >> v.paired) * width)
    target, tap_step, step = (stage.rows, width, job.taps * width) if job.staged else (packed, tap_size, width)
    for tap in range(job.taps if columns < width else 0):
        for k in range(count):
            clear(v, target + (tap * tap_step + k * step), width)
    # One matrix for each tap; or one for each depth, if taps are contiguous; or one for all, if depths follow on.
    matrices = job.taps
    apart = (job.tap_step, tap_step)
    rows = count
    source_step = job.depth_step
    target_step = step
    if job.staged and job.depth_step == job.taps * job.tap_step:
        matrices = 1
        rows = count * job.taps
        source_step = job.tap_step
        target_step = width
    elif job.tap_step == 1 and job.taps >= v.square:
        matrices = count
        apart = (job.depth_step, step)
        rows = job.taps
        source_step = 1
        target_step = tap_step
    for i in range(matrices):
        start, end = source + i * apart[0], target + i * apart[1]
        copy_matrix(v, start, source_step, job.column_step, end, target_step, rows, columns)
    for tap in range(job.taps if job.staged else 0):
        for k in range(count >> v.paired):
            row = target + (tap * width + (k << v.paired) * step)
            for j in range(0, width, v.lanes):
                value = as_factor(v, load(v, row + j), load(v, row + (v.paired * step + j)))
                store(packed + (tap * tap_size + k * width + j), value)


def pack(program: Program, weight: View, packed: View) -> None:
    """[groups, taps, depth, columns] as panels for the tile product: [groups, panels, taps, depth, width].

    If `packed` has half the depth, it gets pairs of bfloat16.
    """
    groups, taps, depth, columns = weight.shape
    _, panels, _, packed_depth, width = packed.shape
    paired = packed_depth < depth
    staged = paired or (taps > 1 and weight.steps[1:3] == (1, taps))
    job = _Pack(
        weight=weight,
        group_step=weight.steps[0],
        tap_step=weight.steps[1],
        depth_step=weight.steps[2],
        column_step=weight.steps[3],
        taps=taps,
        depth=depth,
        columns=columns,
        width=width,
        run=_PACKED_RUN if weight.steps[2] == 1 or taps <= 9 else 2 + _STAGED_ROWS // taps // 2 * 2,
        staged=staged,
        packed=packed,
    )
    program.launch(
        _pack,
        plain(host(), program.v.dtype, paired=int(paired)),
        job,
        tasks=groups * panels * -(-depth // job.run),
        work=math.prod(packed.shape) * COPY_WORK,
        scratch=_Stage(rows=staged * job.run * taps * width),
    )


def by_tap(program: Program, weight: View, packed: View) -> None:
    """A depthwise weight [channels, taps] as `packed` [taps, channels to a whole number of vectors]."""
    channels, taps = weight.shape
    channel_step, tap_step = weight.steps
    as_groups = View(weight.start, (1, 1, taps, channels), (0, 0, tap_step, channel_step), weight.dtype)
    pack(program, as_groups, View.dense(packed.start, (1, 1, 1, *packed.shape), packed.dtype))
