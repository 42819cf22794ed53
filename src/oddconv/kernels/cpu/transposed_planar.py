"""Depthwise transposed convolution in NCHW order, forward: each output phase is a small dense convolution.

A task owns a band of rows of some output planes. It copies the input rows that they need into a buffer with
a margin of zeros. A vector runs along the input's width; the sums of all `v.phases` column phases, for
`v.rows` rows of one row phase, are held in registers, interleaved there, and stored once.
"""

import functools
from typing import NamedTuple

import numpy as np

from oddconv.dispatch.kernel import Declined, Kernel, Score
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.kernels.buffers import aligned
from oddconv.kernels.cpu.arrays import COPY_WORK, contiguous, in_order
from oddconv.kernels.cpu.compiler import inline
from oddconv.kernels.cpu.machine import Machine, host
from oddconv.kernels.cpu.matrix import add_residual, clear, copy_row
from oddconv.kernels.cpu.native import Floats, Int64s, Variant, address, floats_at, registers
from oddconv.kernels.cpu.threads import launch
from oddconv.kernels.cpu.tile import plain, round_up
from oddconv.kernels.cpu.vector import fma, load, rectify, splat, store_interleaved
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.transposed import TransposedProblem

_SUMS = 8  # registers for them, and so the largest stride
_TASK_SIZE = 16384  # outputs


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
        if job.relu and not address(job.residual):
            for i in range(v.rows * v.phases):
                sums[i] = rectify(v, sums[i])
        whole = column + run <= z.out_width
        for i in range(v.rows):
            if i < count:
                target = out + (i * z.stride * z.out_width + column)
                store_interleaved(v, target if whole else spare + i * run, sums + i * v.phases)
        if not whole:
            for i in range(min(count, v.rows)):
                copy_row(v, spare + i * run, out + (i * z.stride * z.out_width + column), z.out_width - column)
        buffer += v.lanes


def _convolve(v: Variant, job: _Job, index: int, scratch: int) -> None:
    z, buffer = job.tiling, floats_at(v, scratch)
    bunch, band = divmod(index, z.bands)
    first, weights = band * z.band, buffer + (z.rows + z.band) * z.step
    top, begin, end = first + z.top, max(z.left, 0), min(z.left + z.step, z.width)
    clear(v, buffer, (z.rows + z.band) * z.step)
    for plane in range(bunch * z.bunch, min((bunch + 1) * z.bunch, z.planes)):
        channel, x = plane % z.channels, job.x + plane // z.multiplier * z.height * z.width
        for y in range(max(top, 0), min(top + z.rows, z.height) if begin < end else 0):
            copy_row(v, x + (y * z.width + begin), buffer + ((y - top) * z.step + begin - z.left), end - begin)
        for i in range(z.starts[z.stride] * v.phases):
            weights[i] = job.weight[channel * z.tap_count + z.taps[i]] if z.taps[i] >= 0 else 0
        bias = job.bias[channel] if address(job.bias) else 0
        for r in range(0, z.band, v.rows):
            for phase in range(z.stride):
                y = (first + r) * z.stride + phase
                if y < z.out_height:
                    out = job.out + (plane * z.out_height + y) * z.out_width
                    _rows(v, job, phase, buffer + r * z.step, weights, bias, out, -((y - z.out_height) // z.stride))
        if address(job.residual):
            start = (plane * z.out_height + first * z.stride) * z.out_width
            count = min(z.band * z.stride, z.out_height - first * z.stride) * z.out_width
            add_residual(v, job.out + start, job.residual + start, count, job.relu)


def _phases(p: TransposedProblem, axis: int) -> list[list[tuple[int, int]]]:
    """For each phase of an axis, its (tap, shift): output `q * stride + phase` reads input `q + shift`."""
    w = p.window
    phases: list[list[tuple[int, int]]] = [[] for _ in range(min(w.stride[axis], p.out_size[axis]))]
    for tap in range(w.kernel[axis]):
        shift, phase = divmod(tap * w.dilation[axis] - w.pad_begin[axis], w.stride[axis])
        if phase < len(phases) and -p.size[axis] < shift < p.out_size[axis]:
            phases[phase].append((tap, -shift))
    return phases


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
    channels, bunch = p.out_shape[1], max(_TASK_SIZE // (height * width), 1)
    z = _Tiling(
        starts, offsets, taps, p.window.taps, stride, p.size[0], p.size[1], height, width, p.batch * channels, channels,
        p.multiplier, band, -(-height // (stride * band)), bunch, top, left, rows, step,
    )  # fmt: skip
    return v, z, ((rows + band) * step + len(taps) + _SUMS * v.lanes) * v.itemsize


class Phased(Kernel):
    name = "phased"

    def score(self, problem: TransposedProblem) -> float | Declined:
        if problem.channels_last:
            return Declined("needs NCHW memory order, got channels-last")
        if problem.window.stride[1] > _SUMS:
            return Declined(f"needs a stride of at most {_SUMS} along the width, got {problem.window.stride}")
        return Score.SPECIALISED

    def run(
        self,
        p: TransposedProblem,
        state: None,
        /,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        v, z, scratch = _layout(p, host())
        out = aligned(p.out_shape, v.dtype)
        added = None if residual is None else in_order(v, residual, channels_last=False)
        x = in_order(v, x, channels_last=False)
        job = _Job(z, x, contiguous(v, weight), contiguous(v, bias), added, p.relu, out)
        launch(_convolve, v, job, -(-z.planes // z.bunch) * z.bands, 2 * p.work + out.size * COPY_WORK, scratch)
        return out.astype(p.dtype, copy=False)


register_kernel(keys.TRANSPOSED.op, Phased(), dtypes=FLOATS)
