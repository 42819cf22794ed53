"""Counts [samples] -> starts [samples + 1], checked: no count is negative, and they add up to the rows."""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.sizes import equal
from oddconv.dispatch.binding import Call, Operands
from oddconv.kernels.cpu.compiler.native import Int64s, Variant
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.ops.points.clouds import BAD_COUNTS, computed_in


class Samples(NamedTuple):
    starts: Int64s  # [length + 1]
    length: int


class _Job(NamedTuple):
    counts: Int64s
    samples: Samples
    rows: int


def _add_up(v: Variant, job: _Job, index: int) -> None:
    """After a count that does not fit, every start is -1."""
    start = 0
    for sample in range(job.samples.length):
        job.samples.starts[sample] = start
        count = job.counts[sample]
        start = start + count if start >= 0 and 0 <= count <= job.rows - start else -1
    job.samples.starts[job.samples.length] = start


def samples_of(plan: Plan, counts: View, rows: int, name: str, owner: str) -> Samples:
    """Record the starts of int64 `counts`. The names are for the error."""
    length = counts.shape[0]
    starts = plan.temporary((length + 1,), "int64")
    plan.launch(_add_up, Variant(), _Job(counts, Samples(starts, length), rows), tasks=1, work=0)
    plan.require(equal(plan.read(starts, length), rows), BAD_COUNTS.format(name=name, owner=owner), rows)
    return Samples(starts, length)


@inline
def first_run(samples: Samples, sample: int, length: int) -> int:
    """Where a sample's runs of `length` rows start, in a numbering that leaves each sample enough."""
    first: int = samples.starts[sample] // length + sample
    return first


@inline
def owner_of(samples: Samples, run: int, length: int) -> int:
    """The sample that has a run in that numbering."""
    low, high = 0, samples.length - 1
    while low < high:
        middle = (low + high + 1) >> 1
        low, high = (middle, high) if first_run(samples, middle, length) <= run else (low, middle - 1)
    return low


def run_count(samples: Samples, rows: int, length: int) -> int:
    return rows // length + samples.length


def cloud_of(call: Call, operands: Operands, name: str, counts_name: str) -> tuple[Array, Array]:
    """A call's points and their counts, in the dtypes that the plans take."""
    points = np.asarray(call.native(operands[name]), computed_in(call.problem.dtype))
    counts = call.native(operands.get(counts_name))
    return points, np.asarray([len(points)] if counts is None else counts, np.int64)
