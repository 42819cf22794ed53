"""The sites that a strided or transposed layer reaches: list their keys, sort those, and decode them.

On each axis a site has a quotient and a remainder: of its padded position by the stride or, if transposed, its position
times the stride and 0. A tap reaches the quotient plus its shift, from the sites that have its remainder.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.native import Int64s, Variant, address, lowest_bit, registers
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.keys import Coords, Numbers, chunk_size, coordinate, coords_of, quotient
from oddconv.kernels.cpu.rulebook.sorting import COUNT, GREATEST, LEAST, sort
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.launch import Launch
from oddconv.kernels.cpu.simd.vector import bits, load, splat
from oddconv.ops.checks import Array
from oddconv.ops.memory import check_fits
from oddconv.ops.rulebook import RulebookProblem

_WORD = 64  # sites whose taps are tried together
_RECENT = 2048  # entries in the table that drops most repeated keys before they are sorted


class _Window(NamedTuple):
    """A *step* is one tap of one axis."""

    axes: Int64s  # [rank, 4]: factor, padding, divisor, output size
    steps: Int64s  # [step_count, 3]: axis, shift, remainder
    step_count: int
    taps: Int64s  # [tap_count, rank + 1]: its step on each axis, and what it adds to a key
    tap_count: int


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
        s.bases[i] = coordinate(job.coords, first + i, 0)
    for axis in range(v.rank):
        a = job.window.axes + 4 * axis
        factor, padding, divisor, size, reciprocal = a[0], a[1], a[2], a[3], 1 / a[2]
        for i in range(count):
            position = coordinate(job.coords, first + i, axis + 1) * factor + padding
            whole = quotient(v, position, divisor, reciprocal)
            s.quotients[axis * _WORD + i], s.remainders[axis * _WORD + i] = whole, position - whole * divisor
            s.bases[i] = s.bases[i] * size + whole


@inline
def _mark(v: Variant, w: _Window, s: _Scratch) -> None:
    for step in range(w.step_count):
        axis, live = w.steps[3 * step], 0
        shift, remainder = splat(v, w.steps[3 * step + 1]), splat(v, w.steps[3 * step + 2])
        for i in range(0, _WORD, v.lanes):
            reached = load(v, s.quotients + (axis * _WORD + i)) + shift
            inside = (reached >= splat(v, 0)) & (reached < splat(v, w.axes[4 * axis + 3]))
            live |= bits(inside & (load(v, s.remainders + (axis * _WORD + i)) == remainder)) << i
        s.live[step] = live


def _reach(v: Variant, job: _Reach, index: int, s: _Scratch) -> None:
    w, out, end = job.window, job.keys + index * job.chunk_step, min((index + 1) * job.chunk, job.coords.rows)
    stored, least, greatest = 0, 2**63 - 1, 0
    for slot in range(_RECENT):
        s.recent[slot] = -1
    for first in range(index * job.chunk, end, _WORD):
        count = min(end - first, _WORD)
        _divide(v, job, s, first, count)
        _mark(v, w, s)
        for tap in range(w.tap_count):
            steps, left = w.taps + tap * (v.rank + 1), -1 if count == _WORD else (1 << count) - 1
            for axis in range(v.rank):
                left &= s.live[steps[axis]]
            difference = steps[v.rank]
            while left:
                key = s.bases[lowest_bit(left)] + difference
                slot = key * 0x2545F4914F6CDD1D >> 40 & _RECENT - 1
                out[stored] = key
                stored, left = stored + (s.recent[slot] != key), left & left - 1
                s.recent[slot] = key
    for i in range(stored):
        least, greatest = min(least, out[i]), max(greatest, out[i])
    summary = job.summary + 3 * index
    summary[COUNT], summary[LEAST], summary[GREATEST] = stored, least, greatest


class _Decode(NamedTuple):
    keys: Numbers
    runs: Int64s  # [tasks, 2], from `sort`
    size: Int64s
    coords: Coords


def _decode(v: Variant, job: _Decode, index: int) -> None:
    row, sizes, reciprocals = 0, registers(0), registers(0.0)
    for run in range(index):
        row += job.runs[2 * run + 1]
    for axis in range(v.rank):
        sizes[axis], reciprocals[axis] = job.size[axis], 1 / job.size[axis]
    keys = job.keys + job.runs[2 * index]
    for i in range(job.runs[2 * index + 1]):
        key = keys[i]
        for axis in range(v.rank, -1, -1):
            position = key
            if axis:
                key = quotient(v, key, sizes[axis - 1], reciprocals[axis - 1])
                position -= key * sizes[axis - 1]
            if address(job.coords.wide):
                job.coords.wide[(row + i) * (v.rank + 1) + axis] = position
            else:
                job.coords.narrow[(row + i) * (v.rank + 1) + axis] = position


def _window(p: RulebookProblem) -> _Window:
    w, axes, steps = p.window, [], []
    for axis, size in enumerate(p.out_size):
        stride, padding, reaches = w.stride[axis], w.pad_begin[axis], range(0, w.span[axis], w.dilation[axis])
        if p.kind == "transposed":
            axes.append((stride, 0, 1, size))
            steps += [(axis, reach - padding, 0) for reach in reaches]
        else:
            axes.append((1, padding, stride, size))
            steps += [(axis, -(reach // stride), reach % stride) for reach in reaches]
    by_step = np.array(steps, np.int64)
    by_tap = np.indices(w.kernel, np.int64).reshape(w.rank, -1).T + np.cumsum([0, *w.kernel[:-1]])
    differences = by_step[by_tap, 1] @ np.array([math.prod(p.out_size[axis + 1 :]) for axis in range(w.rank)])
    return _Window(
        axes=np.array(axes, np.int64),
        steps=by_step,
        step_count=len(steps),
        taps=np.ascontiguousarray(np.column_stack([by_tap, differences]), np.int64),
        tap_count=w.taps,
    )


class Reach:
    """For one layer and grid."""

    def __init__(self, p: RulebookProblem, team: Team) -> None:
        w, self._dtype, self._team = p.window, p.dtype, team
        self._window, self._size = _window(p), np.array(p.out_size, np.int64)
        periods = [s // math.gcd(s, d) if p.reads_finer else 1 for s, d in zip(w.stride, w.dilation, strict=True)]
        self._most = math.prod(-(-k // period) for k, period in zip(w.kernel, periods, strict=True))  # from one site

    def sites(self, v: Variant, coords: Array) -> Array:
        """Every site of the output grid that some tap links to one of `coords`, in sorted order."""
        chunk = chunk_size(len(coords) * -(-self._most // 8)) // -(-self._most // 8) + 1
        tasks, work = -(-len(coords) // chunk), len(coords) * (self._most + 8) * 64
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
        runs = sort(v, job.keys, None, job.summary, job.chunk_step, self._team)
        sites = buffers.empty((int(runs[:, 1].sum()), v.rank + 1), self._dtype)
        decode = _Decode(keys=job.keys, runs=runs, size=self._size, coords=coords_of(sites))
        Launch(_decode, v._replace(lanes=1), decode).run(self._team, tasks=tasks, work=len(sites) * 256)
        return sites
