"""The output sites of a strided or transposed layer: list their keys, sort those, and decode them.

coords [n, 1 + rank] -> keys [tasks, chunk], with repeats -> distinct coords [m, 1 + rank], sorted.

On each axis a site has a quotient and a remainder: of its padded position by the stride or, if transposed, its position
times the stride and 0. A tap reaches the quotient plus its shift, from the sites that have its remainder.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.memory import check_fits
from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.native import Int64s, Variant, address, lowest_bit, registers
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.keys import Coords, Numbers, chunk_size, coordinate, coords_of, quotient
from oddconv.kernels.cpu.rulebook.sorting import COUNT, GREATEST, LEAST, sort_now
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.launch import Launch
from oddconv.kernels.cpu.simd.vector import bits, load, splat
from oddconv.ops.bounds import row_major_steps
from oddconv.ops.rulebook import RulebookProblem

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
    taps: Int64s  # [tap_count, rank + 1]: its step on each axis, and what it adds to a key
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
            steps = w.taps + tap * (v.rank + 1)
            left = -1 if count == _WORD else (1 << count) - 1
            for axis in range(v.rank):
                left &= s.live[steps[axis]]
            difference = steps[v.rank]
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
    columns: Int64s  # [rank + 1, 3]: size, scale, origin
    coords: Coords


def _decode(v: Variant, job: _Decode, index: int) -> None:
    row = 0
    sizes = registers(0)
    reciprocals = registers(0.0)
    scales = registers(0)
    origins = registers(0)
    for run in range(index):
        row += job.runs[2 * run + 1]
    for axis in range(v.rank + 1):
        sizes[axis], reciprocals[axis] = job.columns[3 * axis], 1 / job.columns[3 * axis]
        scales[axis], origins[axis] = job.columns[3 * axis + 1], job.columns[3 * axis + 2]
    keys = job.keys + job.runs[2 * index]
    for i in range(job.runs[2 * index + 1]):
        key = keys[i]
        for axis in range(v.rank, -1, -1):
            position = key
            if axis:
                key = quotient(v, key, sizes[axis], reciprocals[axis])
                position -= key * sizes[axis]
            position = position * scales[axis] + origins[axis]
            if address(job.coords.wide):
                job.coords.wide[(row + i) * (v.rank + 1) + axis] = position
            else:
                job.coords.narrow[(row + i) * (v.rank + 1) + axis] = position


class Reach:
    """Lists the output sites of one layer on one grid.

    `taps` [taps, rank] has each tap's index in each axis's `steps`. One input site reaches at most `most` outputs.
    """

    def __init__(
        self,
        axes: list[Axis],
        taps: Array,
        most: int,
        dtype: str,
        team: Team,
        first_batch: int = 0,
        floors: bool = False,
    ) -> None:
        steps = np.array([(place, *step) for place, axis in enumerate(axes) for step in axis.steps], np.int64)
        by_tap = taps + np.cumsum([0, *(len(axis.steps) for axis in axes[:-1])])
        differences = steps[by_tap, 1] @ np.array(row_major_steps(tuple(axis.size for axis in axes)))
        self._window = _Window(
            axes=np.array([(axis.factor, axis.padding, axis.divisor, axis.size) for axis in axes], np.int64),
            steps=steps,
            step_count=len(steps),
            taps=np.ascontiguousarray(np.column_stack([by_tap, differences]), np.int64),
            tap_count=len(taps),
            first_batch=first_batch,
            floors=floors,
        )
        self._columns = np.array([(1, 1, first_batch), *((a.size, a.scale, a.origin) for a in axes)], np.int64)
        self._most = most
        self._dtype = dtype
        self._team = team

    def sites(self, v: Variant, coords: Array) -> Array:
        """Every site of the output grid that some tap links to one of `coords`, in sorted order."""
        chunk = chunk_size(len(coords) * -(-self._most // 8)) // -(-self._most // 8) + 1
        tasks = -(-len(coords) // chunk)
        work = len(coords) * (self._most + 8) * 64
        check_fits("the list of output sites", (len(coords), self._most), 2 * v.itemsize)
        job = _Reach(
            coords=coords_of(coords),
            window=self._window,
            chunk=chunk,
            chunk_step=chunk * self._most,
            keys=buffers.empty((len(coords) * self._most,), v.dtype),
            summary=np.empty((tasks, 3), np.int64),
        )
        scratch = _Scratch(
            recent=_RECENT,
            quotients=v.rank * _WORD,
            remainders=v.rank * _WORD,
            bases=_WORD,
            live=self._window.step_count,
        )
        Launch(_reach, v, job, scratch).run(self._team, tasks=tasks, work=work)
        runs = sort_now(v, job.keys, None, job.summary, job.chunk_step, self._team)
        sites = buffers.empty((int(runs[:, 1].sum()), v.rank + 1), self._dtype)
        decode = _Decode(keys=job.keys, runs=runs, columns=self._columns, coords=coords_of(sites))
        Launch(_decode, v._replace(lanes=1), decode).run(self._team, tasks=tasks, work=len(sites) * 256)
        return sites


def layer_reach(p: RulebookProblem, team: Team) -> Reach:
    w = p.window
    axes = []
    for axis, size in enumerate(p.out_size):
        stride = w.stride[axis]
        padding = w.pad_begin[axis]
        reaches = range(0, w.span[axis], w.dilation[axis])
        if p.kind == "transposed":
            steps = [(reach - padding, 0) for reach in reaches]
            axes.append(Axis(factor=stride, padding=0, divisor=1, size=size, steps=steps))
        else:
            steps = [(-(reach // stride), reach % stride) for reach in reaches]
            axes.append(Axis(factor=1, padding=padding, divisor=stride, size=size, steps=steps))
    periods = [s // math.gcd(s, d) if p.reads_finer else 1 for s, d in zip(w.stride, w.dilation, strict=True)]
    most = math.prod(-(-k // period) for k, period in zip(w.kernel, periods, strict=True))
    return Reach(axes, np.indices(w.kernel, np.int64).reshape(w.rank, -1).T, most, p.dtype, team)
