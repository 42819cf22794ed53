"""Depthwise transposed convolution in NCHW order, forward: each output phase is a small dense convolution.

A task owns a band of rows of some output planes. It copies the input rows that they need into a buffer with
a margin of zeros. A vector runs along the input's width; the sums of all `v.phases` column phases, for
`v.rows` rows of one row phase, are held in registers, interleaved there, and stored once. Small problems
read their taps from a list, so that one compilation serves all their windows; large ones unroll them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oddconv.dispatch.kernel import Constants, Declined, Kernel, Score
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.buffers import aligned
from oddconv.kernels.cpu.arrays import COPY_WORK, contiguous, in_order
from oddconv.kernels.cpu.compiler import inline
from oddconv.kernels.cpu.machine import Machine, host
from oddconv.kernels.cpu.matrix import clear, copy_row, finish_run
from oddconv.kernels.cpu.native import Floats, Int64s, Variant, address, floats_at, registers
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import plain, round_up
from oddconv.kernels.cpu.transposed_unrolled import Phases, unrolled_block
from oddconv.kernels.cpu.vector import fma, load, splat, store_interleaved
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.transposed import TransposedProblem

_SUMS = 8  # registers for them, and so the largest stride
_UNROLLED_WORK = 1 << 20  # multiply-adds from which a window is worth a compilation of its own
_UNROLLED_TAPS = 512  # the longest block of straight-line code
_TASK_SIZE = 16384  # outputs in a band; a task has a few bands, so that clearing its buffer costs little


class _Tiling(NamedTuple):
    """Output (r * stride + row phase, q * v.phases + column phase) reads the buffer around [r, q]."""

    starts: Int64s  # [stride + 1]: each row phase's entries
    offsets: Int64s  # [entries, v.phases], into the buffer
    taps: Int64s  # [entries, v.phases]; -1 where a column phase has fewer taps than the others
    tap_count: int
    stride: int
    height: int
    width: int
    out_height: int
    out_width: int
    planes: int
    channels: int  # of the output
    multiplier: int
    band: int  # values of r
    bands: int
    bunch: int  # planes in a task
    top: int  # the input row and column at the buffer's corner
    left: int
    rows: int  # of the buffer. `band` rows of zeros follow, for the missing taps to read
    step: int


class _Job(NamedTuple):
    tiling: _Tiling
    x: Floats
    weight: Floats
    bias: Floats
    residual: Floats
    relu: int
    out: Floats


@inline
def _rows(
    v: Variant, job: _Job, phase: int, buffer: Floats, weights: Floats, bias: float, out: Floats, count: int
) -> None:
    """Compute `v.rows` rows of one phase, and store the first `count`."""
    z, sums, run = job.tiling, registers(splat(v, 0)), v.phases * v.lanes
    spare = weights + z.starts[z.stride] * v.phases
    for column in range(0, z.out_width, run):
        for i in range(v.rows * v.phases):
            sums[i] = splat(v, bias)
        for entry in range(z.starts[phase], z.starts[phase + 1]):
            for j in range(v.phases):
                source, weight = buffer + z.offsets[entry * v.phases + j], splat(v, weights[entry * v.phases + j])
                for i in range(v.rows):
                    sums[i * v.phases + j] = fma(load(v, source + i * z.step), weight, sums[i * v.phases + j])
        whole = column + run <= z.out_width
        for i in range(v.rows):
            if i < count:
                target = out + (i * z.stride * z.out_width + column)
                store_interleaved(v, target if whole else spare + i * run, sums + i * v.phases)
        if not whole:
            for i in range(min(count, v.rows)):
                copy_row(v, spare + i * run, out + (i * z.stride * z.out_width + column), z.out_width - column)
        buffer += v.lanes


@inline
def _listed(v: Variant, job: _Job, buffer: Floats, weight: Floats, bias: float, out: Floats, height: int) -> None:
    """The `height` output rows of a band, for any window."""
    z = job.tiling
    weights = buffer + (z.rows + z.band) * z.step
    for i in range(z.starts[z.stride] * v.phases):
        weights[i] = weight[z.taps[i]] if z.taps[i] >= 0 else 0
    for r in range(0, z.band, v.rows):
        for phase in range(min(z.stride, height - r * z.stride)):
            y = r * z.stride + phase
            _rows(v, job, phase, buffer + r * z.step, weights, bias, out + y * z.out_width, -((y - height) // z.stride))


@inline
def _unrolled(v: Variant, job: _Job, buffer: Floats, weight: Floats, bias: float, out: Floats, height: int) -> None:
    """The same, for the variant's window."""
    z, run, start = job.tiling, v.phases * v.lanes, splat(v, bias)
    spare, y = buffer + (z.rows + z.band) * z.step, 0
    while y < height:
        source, rows = buffer, min(v.rows * z.stride, height - y)
        for column in range(0, z.out_width, run):
            target, whole = out + (y * z.out_width + column), column + run <= z.out_width and rows == v.rows * z.stride
            unrolled_block(v, source, z.step, weight, start, target if whole else spare, z.out_width if whole else run)
            for i in range(0 if whole else rows):
                copy_row(v, spare + i * run, target + i * z.out_width, min(run, z.out_width - column))
            source += v.lanes
        buffer, y = buffer + v.rows * z.step, y + rows


def _task(compute: Callable[..., None]) -> Callable[..., None]:
    def convolve(v: Variant, job: _Job, index: int, scratch: int) -> None:
        z, buffer = job.tiling, floats_at(v, scratch)
        bunch, band = divmod(index, z.bands)
        top, begin, end = band * z.band + z.top, max(z.left, 0), min(z.left + z.step, z.width)
        first = band * z.band * z.stride
        height = min(z.band * z.stride, z.out_height - first)
        clear(v, buffer, (z.rows + z.band) * z.step)
        for plane in range(bunch * z.bunch, min((bunch + 1) * z.bunch, z.planes)):
            channel, x = plane % z.channels, job.x + plane // z.multiplier * z.height * z.width
            for y in range(max(top, 0), min(top + z.rows, z.height) if begin < end else 0):
                copy_row(v, x + (y * z.width + begin), buffer + ((y - top) * z.step + begin - z.left), end - begin)
            bias, start = job.bias[channel] if address(job.bias) else 0, (plane * z.out_height + first) * z.out_width
            compute(v, job, buffer, job.weight + channel * z.tap_count, bias, job.out + start, height)
            finish_run(v, job.out, job.residual, start, height * z.out_width, job.relu)

    return convolve


_TASKS = {False: _task(_listed), True: _task(_unrolled)}


def _phases(p: TransposedProblem, axis: int) -> list[list[tuple[int, int]]]:
    """For each phase of an axis, its (tap, shift): output `q * stride + phase` reads input `q + shift`."""
    w = p.window
    phases: list[list[tuple[int, int]]] = [[] for _ in range(min(w.stride[axis], p.out_size[axis]))]
    for tap in range(w.kernel[axis]):
        shift, phase = divmod(tap * w.dilation[axis] - w.pad_begin[axis], w.stride[axis])
        if phase < len(phases) and -p.size[axis] < shift < p.out_size[axis]:
            phases[phase].append((tap, -shift))
    return phases


def _moved(phases: list[list[tuple[int, int]]], tap_step: int, corner: int) -> Phases:
    """The same, counted in a channel's weights and from the buffer's corner."""
    return tuple(tuple((tap * tap_step, shift - corner) for tap, shift in phase) for phase in phases)


@functools.lru_cache(256)
def _layout(p: TransposedProblem, machine: Machine) -> tuple[Variant, _Tiling, int]:
    """Also returns the bytes of scratch memory."""
    down, across = _phases(p, 0), _phases(p, 1)
    (height, width), stride = p.out_size, len(down)
    v = plain(machine, p.dtype, phases=len(across), rows=min(_SUMS // len(across), 4))
    ys, xs = ([shift for phase in axis for _, shift in phase] or [0] for axis in (down, across))
    top, left = min(ys), min(xs) // v.lanes * v.lanes
    step = round_up(-(-width // v.phases), v.lanes) + round_up(max(xs) - left, v.lanes)
    bands = -(-height // max(_TASK_SIZE // width, 4 * stride * (max(ys) - top + 1)))
    band = round_up(-(-height // (stride * bands)), v.rows)
    rows, most = band + max(ys) - top, max(map(len, across))
    entries = [
        [
            ((y - top) * step + phase[n][1] - left, i * p.window.kernel[1] + phase[n][0])
            if n < len(phase)
            else (rows * step, -1)
            for phase in across
        ]
        for row_phase in down
        for i, y in row_phase
        for n in range(most)
    ]
    offsets, taps = np.array(entries, np.int64).reshape(-1, 2).T.copy()
    starts = np.cumsum([0, *(len(phase) * most for phase in down)], dtype=np.int64)
    channels, bunch = p.out_shape[1], max(4 * _TASK_SIZE // (height * width), 1)
    z = _Tiling(
        starts, offsets, taps, p.window.taps, stride, p.size[0], p.size[1], height, width, p.batch * channels, channels,
        p.multiplier, band, -(-height // (stride * band)), bunch, top, left, rows, step,
    )  # fmt: skip
    if p.work >= _UNROLLED_WORK and max(p.window.taps, stride) * v.rows <= _UNROLLED_TAPS:
        v = v._replace(window=(_moved(down, p.window.kernel[1], top), _moved(across, 1, left)))
    return v, z, ((rows + band) * step + len(taps) + _SUMS * v.lanes * (stride if v.window else 1)) * v.itemsize


class Phased(Kernel):
    name = "phased"

    def score(self, problem: TransposedProblem) -> float | Declined:
        if problem.channels_last:
            return Declined("needs NCHW memory order, got channels-last")
        if problem.window.stride[1] > _SUMS:
            return Declined(f"needs a stride of at most {_SUMS} along the width, got {problem.window.stride}")
        return Score.SPECIALISED

    def prepare(self, problem: TransposedProblem, constants: Constants) -> tuple[Variant, _Tiling, int]:
        return _layout(problem, host())

    def run(
        self,
        p: TransposedProblem,
        state: tuple[Variant, _Tiling, int],
        /,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        v, z, scratch = state
        out = aligned(p.out_shape, v.dtype)
        added = None if residual is None else in_order(v, residual, channels_last=False)
        x = in_order(v, x, channels_last=False)
        job = _Job(z, x, contiguous(v, weight), contiguous(v, bias), added, p.relu, out)
        tasks, work = -(-z.planes // z.bunch) * z.bands, 2 * p.work + out.size * COPY_WORK
        launch(_TASKS[bool(v.window)], v, job, tasks, work, scratch)
        return out.astype(p.dtype, copy=False)


register_kernel(keys.TRANSPOSED.op, Phased(), dtypes=FLOATS)
