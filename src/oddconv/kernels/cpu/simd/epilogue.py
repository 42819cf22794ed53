"""The one epilogue of the CPU kernels: scale and shift by channel, residual, ReLU. `ops.epilogue` has the formula.

A tile's sums [pixels, channels] -> `store_sums` -> the output, in either memory order. Bias and batch norm are first
folded into one scale and one shift [channels].
"""

import math
from typing import NamedTuple, cast

from oddconv.kernels.cpu.compiler.native import Floats, Variant, address
from oddconv.kernels.cpu.compiler.translate import routine
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.matrix import Pixels, at, copy_matrix
from oddconv.kernels.cpu.simd.packing import in_order, pixels
from oddconv.kernels.cpu.simd.vector import fma, load, load_first, load_part, rectify, splat, store, store_part
from oddconv.ops.epilogue import NORM, FusedProblem


class Epilogue(NamedTuple):
    """What is applied to a convolution's sums, and where they are stored.

    `scale`, `shift` and `residual.data` may be null. The residual has the output's memory order.
    """

    scale: Floats
    shift: Floats
    residual: Pixels
    relu: int
    out: Pixels


class _Fold(NamedTuple):
    """The job that folds a bias and a batch norm into factors and offsets. The first five fields may be null."""

    bias: Floats
    mean: Floats
    variance: Floats
    scale: Floats
    shift: Floats
    eps: float
    channels: int
    factors: Floats
    offsets: Floats


def _fold(v: Variant, job: _Fold, index: int) -> None:
    for c in range(job.channels):
        factor = job.scale[c] if address(job.scale) else 1.0
        if address(job.variance):
            factor /= math.sqrt(job.variance[c] + job.eps)
        start = (job.bias[c] if address(job.bias) else 0.0) - (job.mean[c] if address(job.mean) else 0.0)
        job.factors[c], job.offsets[c] = factor, start * factor + (job.shift[c] if address(job.shift) else 0.0)


def scale_and_shift(program: Program) -> tuple[View | None, View | None]:
    """The call's bias and norm as one scale and one shift. With no norm, that is just the bias."""
    given = {name: program.optional(name, 1, unit_step=True) for name in ("bias", *NORM)}
    if all(given[name] is None for name in NORM):
        return None, given["bias"]
    p = cast(FusedProblem, program.call.problem)
    factors = program.temporary(p.out_shape[1:2])
    offsets = program.temporary(p.out_shape[1:2])
    job = _Fold(**given, eps=float(p.eps), channels=p.out_shape[1], factors=factors, offsets=offsets)
    program.launch(_fold, Variant(program.v.dtype), job, tasks=1, work=0)
    return factors, offsets


def epilogue(program: Program, out: View) -> Epilogue:
    """The `Epilogue` of the program's call, storing into `out`: [N, C, pixels] or [rows, C]."""
    residual = None
    if "residual" in program.call.layouts and len(out.shape) == 2:
        residual = program.operand("residual", 2, unit_step=True)
    elif "residual" in program.call.layouts:
        residual = in_order(program, "residual", channels_last=out.steps[1] == 1)
    scale, shift = scale_and_shift(program)
    relu = getattr(program.call.problem, "relu", False)
    return Epilogue(scale=scale, shift=shift, residual=pixels(residual), relu=relu, out=pixels(out))


@routine
def finish_run(v: Variant, out: Floats, residual: Floats, first: int, count: int, relu: int) -> None:
    """Apply a residual and ReLU, if any, to a run of outputs that was just stored and so is still in the cache."""
    end = first + count if relu or address(residual) else first
    for i in range(first, end, v.lanes):
        value = load_part(v, out + i, end - i)
        if address(residual):
            value = value + load_part(v, residual + i, end - i)
        store_part(v, out + i, rectify(v, value) if relu else value, end - i)


@routine
def store_sums(
    v: Variant, e: Epilogue, place: tuple[int, int, int], sums: Floats, step: int, rows: int, columns: int
) -> None:
    """Finish a tile of sums, and store it at `place`, which is (image, pixel, channel), in either memory order."""
    early_relu = e.relu and not address(e.residual.data)
    for j in range(0, columns if early_relu or address(e.shift) else 0, v.lanes):
        scale = load_first(v, e.scale + (place[2] + j), columns - j) if address(e.scale) else splat(v, 1)
        shift = load_first(v, e.shift + (place[2] + j), columns - j) if address(e.shift) else splat(v, 0)
        for i in range(rows):
            value = fma(load(v, sums + (i * step + j)), scale, shift)
            store(sums + (i * step + j), rectify(v, value) if early_relu else value)
    out = at(e.out, *place)
    runs = rows
    length = columns
    out_step = e.out.pixel_step
    residual_step = e.residual.pixel_step
    if e.out.channel_step == 1:
        copy_matrix(v, sums, step, 1, out, out_step, rows, columns)
    else:
        out_step = e.out.channel_step
        residual_step = e.residual.channel_step
        runs = columns
        length = rows
        copy_matrix(v, sums, 1, step, out, out_step, columns, rows)
    for i in range(runs if address(e.residual.data) else 0):
        finish_run(v, out + i * out_step, at(e.residual, *place) + i * residual_step, 0, length, e.relu)
