"""Finding an operand's zeros, for the product of `nonzero`.

rows [n, groups, depth] -> marks [n, groups, slices], int64: a bit for each factor that is not zero.

A survey of a few rows comes first, so that an operand without zeros costs next to nothing. The rows follow from the
operand's shape alone, and so equal operands always take the same path.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.base.sizes import least
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant, address, bit_count
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import Constant
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.matrix import Pixels, at
from oddconv.kernels.cpu.simd.packing import COPY_WORK
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import bits, load, load_part, splat

SLICE = 64  # factors to a word of marks
_FEWEST_WORK = 1 << 23  # multiply-adds, below which looking for zeros is not worth its launches
_SURVEYED = 64  # rows
_MARKED = 512  # rows in a task
_CHECKED = 1 << 15  # weights in a task


class _Job(NamedTuple):
    source: Pixels  # whose channels are contiguous
    rows: int  # of all images
    pixels: int
    groups: int
    depth: int
    marks: Int64s  # [rows, groups, slices]; null to survey the rows instead
    weights: Floats
    weight_count: int
    findings: Int64s  # [2]: the surveyed factors that are not zero, and whether every weight is finite


@inline
def _mark(v: Variant, factors: Floats, count: int) -> int:
    word = 0
    if count >= SLICE:
        for j in range(0, SLICE, v.lanes):
            word |= bits(load(v, factors + j) != splat(v, 0)) << j
        return word
    for j in range(0, count, v.lanes):
        word |= bits(load_part(v, factors + j, count - j) != splat(v, 0)) << j
    return word


@inline
def _check(v: Variant, job: _Job, first: int) -> None:
    faults = 0
    for i in range(first, min(first + _CHECKED, job.weight_count), v.lanes):
        faults |= bits(load(v, job.weights + i) * splat(v, 0) != splat(v, 0))
    if faults:
        job.findings[1] = 0


def _look(v: Variant, job: _Job, index: int) -> None:
    """Survey some rows; or mark a run of them; or, after the last run, check a run of the weights."""
    surveys = address(job.marks) == 0
    first = index * _MARKED
    if first >= job.rows:
        return _check(v, job, (index + -job.rows // _MARKED) * _CHECKED)
    found = 0
    cell = first * job.groups * -(-job.depth // SLICE)
    image, pixel = divmod(first, job.pixels)
    for i in range(_SURVEYED if surveys else min(_MARKED, job.rows - first)):
        if surveys:  # steps of the golden ratio fall evenly on any image
            image, pixel = divmod(((i + 1) * 0x9E3779B9 & 0xFFFFFFFF) * job.rows >> 32, job.pixels)
        for group in range(job.groups):
            for j in range(0, job.depth, SLICE):
                word = _mark(v, at(job.source, image, pixel, group * job.depth + j), job.depth - j)
                if surveys:
                    found += bit_count(word)
                else:
                    job.marks[cell] = word
                    cell += 1
        image, pixel = (image, pixel + 1) if pixel + 1 < job.pixels else (image + 1, 0)
    if surveys:
        job.findings[0] = found
        job.findings[1] = 1


def marks_if_sparse(
    program: Program,
    source: Pixels,
    shape: tuple[int, int, int, int],
    weights: View | None,
    break_even: float,
    work: int,
) -> tuple[View, int]:
    """Record the choice between the two products. `shape` is the source's (images, pixels, groups, depth).

    Returns the marks, and whether there are any. There are if the product has `work` enough, few enough of some evenly
    spread rows' factors are not zero, and the packed `weights`, if given, are finite. Constant weights are
    checked now, and others in each call.
    """
    plan = program.plan
    images, pixels, groups, depth = shape
    rows = images * pixels
    v = plain(host(), program.v.dtype)
    weight_count = 0 if weights is None else math.prod(weights.shape)
    may_skip = (work >= _FEWEST_WORK) & (rows > 0)
    if weights is not None and isinstance(weights.start, Constant):
        may_skip &= bool(np.isfinite(weights.start.values).all())
        weight_count = 0
    with plan.when(may_skip):
        findings = plan.temporary((2,), "int64")
        job = _Job(source, least(rows, 2**31 - 1), pixels, groups, depth, None, weights, weight_count, findings)
        plan.launch(_look, v, job, tasks=1, work=0)
        with plan.when(plan.read(findings) < int(break_even * _SURVEYED * groups * depth)):
            marks = plan.temporary((rows, groups * -(-depth // SLICE)), "int64")
            tasks = -(-rows // _MARKED) - (-weight_count // _CHECKED)
            work = (rows * groups * depth + weight_count) * COPY_WORK
            plan.launch(_look, v, job._replace(rows=rows, marks=marks), tasks=tasks, work=work)
            skips = plan.read(findings, 1)
    return marks, skips


@inline
def transpose_marks(words: Int64s) -> None:
    """Transpose `SLICE` words as a square of bits, by swapping ever smaller corners."""
    low = 0xFFFFFFFF
    for level in range(6):
        side = 32 >> level
        for first in range(0, SLICE, 2 * side):
            for i in range(first, first + side):
                differing = (words[i] >> side ^ words[i + side]) & low
                words[i] ^= differing << side
                words[i + side] ^= differing
        low ^= low << (side >> 1)
