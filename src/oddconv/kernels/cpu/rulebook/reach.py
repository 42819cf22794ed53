"""The output sites of a strided or transposed layer: list their keys, sort those, and decode them.

coords [n, 1 + rank] -> keys [tasks, chunk], with repeats -> distinct coords [m, 1 + rank], sorted.

On each axis a site has a quotient and a remainder: of its padded position by the stride or, if transposed, its position
times the stride and 0. A tap reaches the quotient plus its shift, from the sites that have its remainder.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.base.window import Window
from oddconv.kernels.cpu.compiler.native import Int64s, Variant, address, lowest_bit, registers
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.keys import (
    SENTINELS,
    Coords,
    KeyWidth,
    Numbers,
    chunk_size,
    coordinate,
    coords_in,
    quotient,
    require_fits,
    write_sentinels,
)
from oddconv.kernels.cpu.rulebook.site_keys import Keys, Numbering
from oddconv.kernels.cpu.rulebook.sorting import COUNT, GREATEST, LEAST, Sorted, sort_either
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.vector import bits, load, splat

_WORD = 64  # sites whose taps are tried together
_RECENT = 2048  # entries in the table that drops most repeated keys before they are sorted


class Axis(NamedTuple):
    """How input positions map to output positions along one axis.

    The quotient is that of `position * factor + padding`, which is not negative. A *step* is one tap of one axis.
    """

    factor: int
    padding: int
    divisor: int
    size: int  # of the output grid
    steps: list[tuple[int, int]]  # shift, remainder
    scale: int = 1  # an output's position is `cell * scale + origin`
    origin: int = 0


class _Window(NamedTuple):
    axes: Int64s  # [rank, 4]: factor, padding, divisor, output size
    steps: Int64s  # [step_count, 3]: axis, shift, remainder
    step_count: int
    taps: Int64s  # [tap_count, rank]: its step on each axis
    tap_count: int
    first_batch: int
    floors: int  # whether every remainder counts as 0


class _Reach(NamedTuple):
    coords: Coords
    window: _Window
    chunk: int
    chunk_step: int
    keys: Numbers  # [tasks, chunk_step]
    summary: Int64s  # [tasks, 3]


class _Scratch(NamedTuple):
    recent: Numbers  # [_RECENT]
    quotients: Numbers  # [rank, _WORD]
    remainders: Numbers
    bases: Int64s  # [_WORD]: the key of each site's quotients
    live: Int64s  # [step_count]: a bit for each site from which the step lands on the grid


@inline
def _divide(v: Variant, job: _Reach, s: _Scratch, first: int, count: int) -> None:
    for i in range(count):
        s.bases[i] = coordinate(job.coords, first + i, 0) - job.window.first_batch
    for axis in range(v.rank):
        a = job.window.axes + 4 * axis
        factor = a[0]
        padding = a[1]
        divisor = a[2]
        size = a[3]
        reciprocal = 1 / a[2]
        for i in range(count):
            position = coordinate(job.coords, first + i, axis + 1) * factor + padding
            whole = quotient(v, position, divisor, reciprocal)
            s.quotients[axis * _WORD + i] = whole
            s.remainders[axis * _WORD + i] = 0 if job.window.floors else position - whole * divisor
            s.bases[i] = s.bases[i] * size + whole


@inline
def _mark(v: Variant, w: _Window, s: _Scratch) -> None:
    for step in range(w.step_count):
        axis = w.steps[3 * step]
        live = 0
        shift = splat(v, w.steps[3 * step + 1])
        remainder = splat(v, w.steps[3 * step + 2])
        for i in range(0, _WORD, v.lanes):
            reached = load(v, s.quotients + (axis * _WORD + i)) + shift
            inside = (reached >= splat(v, 0)) & (reached < splat(v, w.axes[4 * axis + 3]))
            live |= bits(inside & (load(v, s.remainders + (axis * _WORD + i)) == remainder)) << i
        s.live[step] = live


def _reach(v: Variant, job: _Reach, index: int, s: _Scratch) -> None:
    w = job.window
    out = job.keys + index * job.chunk_step
    end = min((index + 1) * job.chunk, job.coords.rows)
    stored = 0
    least = 2**63 - 1
    greatest = 0
    for slot in range(_RECENT):
        s.recent[slot] = -1
    for first in range(index * job.chunk, end, _WORD):
        count = min(end - first, _WORD)
        _divide(v, job, s, first, count)
        _mark(v, w, s)
        for tap in range(w.tap_count):
            steps = w.taps + tap * v.rank
            left = -1 if count == _WORD else (1 << count) - 1
            difference = 0
            for axis in range(v.rank):
                left &= s.live[steps[axis]]
                difference = difference * w.axes[4 * axis + 3] + w.steps[3 * steps[axis] + 1]
            while left:
                key = s.bases[lowest_bit(left)] + difference
                slot = key * 0x2545F4914F6CDD1D >> 40 & _RECENT - 1
                out[stored] = key
                stored = stored + (s.recent[slot] != key)
                left = left & left - 1
                s.recent[slot] = key
    for i in range(stored):
        least, greatest = min(least, out[i]), max(greatest, out[i])
    summary = job.summary + 3 * index
    summary[COUNT] = stored
    summary[LEAST] = least
    summary[GREATEST] = greatest


class _Decode(NamedTuple):
    keys: Numbers
    runs: Int64s  # [tasks, 2], from `sort`
    columns: Int64s  # [rank + 1, 4]: size, scale, origin, step of the new keys
    coords: Coords
    new_keys: Numbers  # [rows + SENTINELS], or null: the sites' keys on another grid
    new_origin: int


def _decode(v: Variant, job: _Decode, index: int) -> None:
    row = 0
    sizes = registers(0)
    reciprocals = registers(0.0)
    scales = registers(0)
    origins = registers(0)
    steps = registers(0)
    for run in range(index):
        row += job.runs[2 * run + 1]
    for axis in range(v.rank + 1):
        column = job.columns + 4 * axis
        sizes[axis] = column[0]
        reciprocals[axis] = 1 / column[0]
        scales[axis] = column[1]
        origins[axis] = column[2]
        steps[axis] = column[3]
    keys = job.keys + job.runs[2 * index]
    for i in range(job.runs[2 * index + 1]):
        key = keys[i]
        new_key = job.new_origin
        for axis in range(v.rank, -1, -1):
            position = key
            if axis:
                key = quotient(v, key, sizes[axis], reciprocals[axis])
                position -= key * sizes[axis]
            new_key += position * steps[axis]
            position = position * scales[axis] + origins[axis]
            if address(job.coords.wide):
                job.coords.wide[(row + i) * (v.rank + 1) + axis] = position
            else:
                job.coords.narrow[(row + i) * (v.rank + 1) + axis] = position
        if address(job.new_keys):
            job.new_keys[row + i] = new_key
    if address(job.new_keys) and index == 0:
        write_sentinels(v, job.new_keys + job.coords.rows)


class Reached(NamedTuple):
    """The output sites' keys, sorted."""

    keys: int  # their address
    found: Sorted


class Reach(NamedTuple):
    """How the taps of one layer lead to its output grid."""

    axes: list[Axis]
    taps: Array  # [taps, rank]: each tap's index in each axis's `steps`
    most: int  # the outputs that one input site can reach
    first_batch: int = 0
    floors: bool = False

    def search(self, plan: Plan, width: KeyWidth, coords: Coords, memory: int) -> Reached:
        """Record the search for every site of the output grid that some tap links to one of `coords`."""
        axes = self.axes
        steps = np.array([(place, *step) for place, axis in enumerate(axes) for step in axis.steps], np.int64)
        by_tap = self.taps + np.cumsum([0, *(len(axis.steps) for axis in axes[:-1])])
        window = _Window(
            axes=plan.integers([n for axis in axes for n in (axis.factor, axis.padding, axis.divisor, axis.size)]),
            steps=plan.constant(steps),
            step_count=len(steps),
            taps=plan.constant(by_tap.astype(np.int64)),
            tap_count=len(by_tap),
            first_batch=self.first_batch,
            floors=self.floors,
        )
        weight = -(-self.most // 8)
        chunk = chunk_size(coords.rows * weight) // weight + 1
        tasks = -(-coords.rows // chunk)
        room = coords.rows * self.most
        require_fits(plan, "the list of output sites", (coords.rows, self.most), 2 * width.itemsize, memory)
        job = _Reach(
            coords=coords,
            window=window,
            chunk=chunk,
            chunk_step=chunk * self.most,
            keys=width.temporary(plan, room),
            summary=plan.temporary((tasks, 3), "int64"),
        )
        cells = len(axes) * _WORD
        scratch = _Scratch(recent=_RECENT, quotients=cells, remainders=cells, bases=_WORD, live=len(steps))
        for v in width.variants(plan):
            plan.launch(_reach, v, job, tasks=tasks, work=coords.rows * (self.most + 8) * 64, scratch=scratch)
        return Reached(job.keys, sort_either(plan, width, job.keys, room, None, job.summary, job.chunk_step))

    def decode(
        self, plan: Plan, width: KeyWidth, reached: Reached, sites: View, numbering: Numbering | None = None
    ) -> Keys:
        """Record the writing of the distinct `sites`, in sorted order. With a `numbering`, also give their keys."""
        count = sites.shape[0]
        steps = (0,) * sites.shape[1] if numbering is None else numbering.steps
        columns = [(1, 1, self.first_batch), *((axis.size, axis.scale, axis.origin) for axis in self.axes)]
        job = _Decode(
            keys=reached.keys,
            runs=reached.found.runs,
            columns=plan.integers([n for column, step in zip(columns, steps, strict=True) for n in (*column, step)]),
            coords=coords_in(sites),
            new_keys=0 if numbering is None else width.temporary(plan, count + SENTINELS),
            new_origin=0 if numbering is None else numbering.origin,
        )
        for v in width.variants(plan):
            plan.launch(_decode, v._replace(lanes=1), job, tasks=reached.found.runs.shape[0], work=count * 256)
        return Keys(job.new_keys, rows=0, length=count, repeats=0)


def layer_reach(w: Window, out_size: Shape, is_transposed: bool) -> Reach:
    """The reach of a strided or transposed layer."""
    axes = []
    for axis, size in enumerate(out_size):
        stride = w.stride[axis]
        padding = w.pad_begin[axis]
        reaches = range(0, w.span[axis], w.dilation[axis])
        if is_transposed:
            steps = [(reach - padding, 0) for reach in reaches]
            axes.append(Axis(factor=stride, padding=0, divisor=1, size=size, steps=steps))
        else:
            steps = [(-(reach // stride), reach % stride) for reach in reaches]
            axes.append(Axis(factor=1, padding=padding, divisor=stride, size=size, steps=steps))
    periods = [1 if is_transposed else s // math.gcd(s, d) for s, d in zip(w.stride, w.dilation, strict=True)]
    most = math.prod(-(-k // period) for k, period in zip(w.kernel, periods, strict=True))
    return Reach(axes, np.indices(w.kernel, np.int64).reshape(w.rank, -1).T, most)
