"""Depthwise transposed convolution in NCHW order, forward: each output phase is a small dense convolution.

x [N, C, H, W], weight [C * multiplier, taps] -> out [N, C * multiplier, oH, oW]. An output's phase is its position
modulo the stride, which decides the taps that reach it.

A task owns a band of rows of some output planes. It copies the input rows that they need into a buffer with
a margin of zeros. A vector runs along the input's width; the sums of all `v.phases` column phases, for
`v.rows` rows of one row phase, are held in registers, interleaved there, and stored once. Small problems
read their taps from a list, so that one compilation serves all their windows; large ones unroll them, and so does
the native library, which is compiled ahead.

Every output adds its inputs in row-major order, in both forms and in `channels_last`. So all three give the same bits.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from oddconv.base.sizes import Size, least, most
from oddconv.dispatch.binding import Call, serve
from oddconv.dispatch.kernel import Declined, Score
from oddconv.kernels.cpu.compiler.halves import typed_like
from oddconv.kernels.cpu.compiler.native import (
    Floats,
    Int64s,
    Variant,
    address,
    prefetch_to_write,
    registers,
)
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.program import Planned, Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.epilogue import finish_run, scale_and_shift
from oddconv.kernels.cpu.simd.matrix import clear, copy_row
from oddconv.kernels.cpu.simd.packing import COPY_WORK, in_order
from oddconv.kernels.cpu.simd.tile import plain, round_up
from oddconv.kernels.cpu.simd.vector import (
    fma,
    load,
    splat,
    store_interleaved,
)
from oddconv.kernels.cpu.transposed.unrolled import Phases, unrolled_block
from oddconv.kernels.cpu.transposed.weights import by_channel
from oddconv.ops.images import ImageSpec
from oddconv.ops.transposed import TRANSPOSED, TransposedProblem

_SUMS = 8  # registers for them, and so the largest stride
_UNROLLED_WORK = 1 << 20  # multiply-adds from which a window is worth a compilation of its own
_UNROLLED_TAPS = 512  # the longest block of straight-line code
_TASK_SIZE = 16384  # outputs in a band
_ENOUGH = 32  # tasks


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
    rows: int  # of the buffer. If taps are listed, `band` rows of zeros follow, for the missing ones to read
    step: int


class _Job(NamedTuple):
    tiling: _Tiling
    x: Floats
    weight: Floats
    bias: Floats
    residual: Floats
    relu: int
    out: Floats


class _Scratch(NamedTuple):
    buffer: Floats  # [rows + band, step]
    weights: Floats  # [entries, v.phases]
    spare: Floats  # where outputs go that would reach past the plane's edge


@inline
def _rows(v: Variant, job: _Job, s: _Scratch, phase: int, buffer: Floats, bias: float, out: Floats, count: int) -> None:
    """Compute `v.rows` rows of one phase, and store the first `count`."""
    z = job.tiling
    sums = registers(splat(v, 0))
    run = v.phases * v.lanes
    weights = s.weights
    spare = typed_like(out, s.spare)
    for column in range(0, z.out_width, run):
        for i in range(v.rows * v.phases):
            sums[i] = splat(v, bias)
        for entry in range(z.starts[phase], z.starts[phase + 1]):
            for j in range(v.phases):
                source = buffer + z.offsets[entry * v.phases + j]
                weight = splat(v, weights[entry * v.phases + j])
                for i in range(v.rows):
                    sums[i * v.phases + j] = fma(load(v, source + i * z.step), weight, sums[i * v.phases + j])
        whole = column + run <= z.out_width
        for i in range(v.rows):
            if i < count:
                target = out + (i * z.stride * z.out_width + column)
                store_interleaved(v, target if whole else spare + i * run, sums + i * v.phases)
                for j in range(0, run, v.line):
                    prefetch_to_write(target + (v.rows * z.stride * z.out_width + j))
        if not whole:
            for i in range(min(count, v.rows)):
                copy_row(v, spare + i * run, out + (i * z.stride * z.out_width + column), z.out_width - column)
        buffer += v.lanes


@inline
def _listed(v: Variant, job: _Job, s: _Scratch, weight: Floats, bias: float, out: Floats, height: int) -> None:
    """The `height` output rows of a band, for any window."""
    z = job.tiling
    for i in range(z.starts[z.stride] * v.phases):
        s.weights[i] = weight[z.taps[i]] if z.taps[i] >= 0 else 0
    for r in range(0, z.band, v.rows):
        for phase in range(min(z.stride, height - r * z.stride)):
            y = r * z.stride + phase
            _rows(v, job, s, phase, s.buffer + r * z.step, bias, out + y * z.out_width, -((y - height) // z.stride))


@inline
def _unrolled(v: Variant, job: _Job, s: _Scratch, weight: Floats, bias: float, out: Floats, height: int) -> None:
    """Compute the `height` output rows of a band, with the variant's window unrolled."""
    z = job.tiling
    run = v.phases * v.lanes
    start = splat(v, bias)
    buffer = s.buffer
    spare = typed_like(out, s.spare)
    y = 0
    while y < height:
        source = buffer
        rows = min(v.rows * z.stride, height - y)
        for column in range(0, z.out_width, run):
            target = out + (y * z.out_width + column)
            whole = column + run <= z.out_width and rows == v.rows * z.stride
            unrolled_block(v, source, z.step, weight, start, target if whole else spare, z.out_width if whole else run)
            for i in range(0 if whole else rows):
                copy_row(v, spare + i * run, target + i * z.out_width, min(run, z.out_width - column))
            source += v.lanes
        buffer = buffer + v.rows * z.step
        y = y + rows


def _task(compute: Callable[..., None]) -> Callable[..., None]:
    def convolve(v: Variant, job: _Job, index: int, s: _Scratch) -> None:
        z = job.tiling
        buffer = s.buffer
        bunch, band = divmod(index, z.bands)
        top = band * z.band + z.top
        begin = max(z.left, 0)
        end = min(z.left + z.step, z.width)
        first = band * z.band * z.stride
        height = min(z.band * z.stride, z.out_height - first)
        clear(v, buffer, (z.rows + z.band if address(z.taps) else z.rows) * z.step)
        for plane in range(bunch * z.bunch, min((bunch + 1) * z.bunch, z.planes)):
            channel = plane % z.channels
            x = job.x + plane // z.multiplier * z.height * z.width
            for y in range(max(top, 0), min(top + z.rows, z.height) if begin < end else 0):
                copy_row(v, x + (y * z.width + begin), buffer + ((y - top) * z.step + begin - z.left), end - begin)
            bias = job.bias[channel] if address(job.bias) else 0
            start = (plane * z.out_height + first) * z.out_width
            compute(v, job, s, job.weight + channel * z.tap_count, bias, job.out + start, height)
            finish_run(v, job.out, job.residual, start, height * z.out_width, job.relu)

    return convolve


_TASKS = {False: _task(_listed), True: _task(_unrolled)}


def _phases(p: TransposedProblem, axis: int) -> list[list[tuple[int, int]]]:
    """For each phase of an axis, its (tap, shift) by rising shift: output `q * stride + phase` reads input `q + shift`.

    If the image's size is known, the phases and taps that miss it are left out.
    """
    w = p.window
    free = isinstance(p.size[axis], Size)
    count = w.stride[axis] if free else min(w.stride[axis], p.out_size[axis])
    phases: list[list[tuple[int, int]]] = [[] for _ in range(count)]
    for tap in reversed(range(w.kernel[axis])):
        shift, phase = divmod(tap * w.dilation[axis] - w.pad_begin[axis], w.stride[axis])
        if free or (phase < count and -p.size[axis] < shift < p.out_size[axis]):
            phases[phase].append((tap, -shift))
    return phases


def _moved(phases: list[list[tuple[int, int]]], tap_step: int, corner: int) -> Phases:
    """`_phases` with each tap as an index into a channel's weights, and each shift from the buffer's corner."""
    return tuple(tuple((tap * tap_step, shift - corner) for tap, shift in phase) for phase in phases)


def bunch_size(planes: int, bands: int, band_size: int) -> int:
    """The planes in a task, which has one band of each. Clearing its buffer costs as much as one more."""
    return most(least(4 * _TASK_SIZE // band_size, planes * bands // _ENOUGH), _TASK_SIZE // 4 // band_size, 1)


def _lists(plan: Plan, down: Phases, across: Phases, step: int, zeros: int) -> tuple[View, View, View]:
    """The tiling's `starts`, `offsets` and `taps`. `zeros` is the offset of the buffer's rows of zeros."""
    longest = max(map(len, across))
    entries = [
        (y * step + phase[n][1], row_tap + phase[n][0]) if n < len(phase) else (zeros, -1)
        for row_phase in down
        for row_tap, y in row_phase
        for n in range(longest)
        for phase in across
    ]
    return (
        plan.integers([0, *itertools.accumulate(len(phase) * longest for phase in down)]),
        plan.integers([offset for offset, _ in entries]),
        plan.integers([tap for _, tap in entries]),
    )


def _layout(plan: Plan, p: TransposedProblem) -> tuple[Variant, _Tiling, _Scratch]:
    down = _phases(p, 0)
    across = _phases(p, 1)
    height, width = p.out_size
    stride = len(down)
    v = plain(host(), p.dtype, phases=len(across), rows=min(_SUMS // len(across), 4))
    ys, xs = ([shift for phase in axis for _, shift in phase] or [0] for axis in (down, across))
    top = min(ys)
    left = min(xs) // v.lanes * v.lanes
    step = round_up(-(-width // v.phases), v.lanes) + round_up(max(xs) - left, v.lanes)
    bands = -(-height // most(_TASK_SIZE // width, 4 * stride * (max(ys) - top + 1)))
    band = round_up(-(-height // (stride * bands)), v.rows)
    rows = band + max(ys) - top
    window = (_moved(down, p.window.kernel[1], top), _moved(across, 1, left))
    worth_compiling = isinstance(p.work, Size) or p.work >= _UNROLLED_WORK
    starts = offsets = taps = None
    if worth_compiling and max(p.window.taps, stride) * v.rows <= _UNROLLED_TAPS:
        v = v._replace(window=window)
    else:
        starts, offsets, taps = _lists(plan, *window, step, rows * step)
    channels = p.out_shape[1]
    bands = -(-height // (stride * band))
    z = _Tiling(
        starts=starts,
        offsets=offsets,
        taps=taps,
        tap_count=p.window.taps,
        stride=stride,
        height=p.size[0],
        width=p.size[1],
        out_height=height,
        out_width=width,
        planes=p.batch * channels,
        channels=channels,
        multiplier=p.multiplier,
        band=band,
        bands=bands,
        bunch=bunch_size(p.batch * channels, bands, band * stride * width),
        top=top,
        left=left,
        rows=rows,
        step=step,
    )
    spare = _SUMS * v.lanes * (stride if v.window else 1)
    return v, z, _Scratch(buffer=(rows + band) * step, weights=taps.shape[0] if taps else 0, spare=spare)


class Phased(Planned[TransposedProblem]):
    """The forward kernel for NCHW.

    Its bands, and whether a window is worth unrolling, follow from the image's size.
    """

    name = "phased"

    @staticmethod
    def score(spec: ImageSpec, target: None) -> float | Declined:
        if spec.layer.channels_last:
            return Declined("needs NCHW memory order, got channels-last")
        if spec.layer.window.stride[1] > _SUMS:
            return Declined(f"needs a stride of at most {_SUMS} along the width, got {spec.layer.window.stride}")
        return Score.SPECIALISED

    def __init__(self, spec: ImageSpec, target: None) -> None:
        self._v = plain(host(), spec.layer.dtype)

    def record(self, call: Call[TransposedProblem]) -> Program[TransposedProblem]:
        p = call.problem
        program = Program(call, self._v)
        v, z, scratch = _layout(program.plan, p)
        scale, shift = scale_and_shift(program)
        job = _Job(
            tiling=z,
            x=in_order(program, "x", channels_last=False, halves=True),
            weight=by_channel(program, scale),
            bias=shift,
            residual=in_order(program, "residual", channels_last=False) if "residual" in call.layouts else None,
            relu=p.relu,
            out=program.output("out", p.out_shape, halves=True),
        )
        tasks = -(-z.planes // z.bunch) * z.bands
        work = 2 * p.work + math.prod(p.out_shape) * COPY_WORK
        program.launch(_TASKS[bool(v.window)], v, job, tasks=tasks, work=work, scratch=scratch)
        return program


serve(TRANSPOSED, Phased)
