"""Sorting one array of keys, with the rulebook's radix sort."""

from typing import NamedTuple

from oddconv.base.sizes import LARGEST
from oddconv.kernels.cpu.compiler.native import Int64s, Variant
from oddconv.kernels.cpu.rulebook import sorting
from oddconv.kernels.cpu.rulebook.keys import chunk_size
from oddconv.kernels.cpu.rulebook.sorting import COUNT, GREATEST, LEAST
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View


class _Job(NamedTuple):
    keys: Int64s
    count: int  # type: ignore[assignment]
    chunk: int  # keys in a task
    summary: Int64s  # [chunks, 3]


def _summarise(v: Variant, job: _Job, index: int) -> None:
    first = index * job.chunk
    end = min(first + job.chunk, job.count)
    least = LARGEST
    greatest = 0
    for i in range(first, end):
        least = min(least, job.keys[i])
        greatest = max(greatest, job.keys[i])
    job.summary[3 * index + COUNT] = end - first
    job.summary[3 * index + LEAST] = least
    job.summary[3 * index + GREATEST] = greatest


def sort_keys(plan: Plan, keys: View) -> View:
    """Record a stable sort, in place, of int64 keys [n] that are not negative. Returns their old places, in int32."""
    (count,) = keys.shape
    chunk = chunk_size(count)
    chunks = -(-count // chunk)
    summary = plan.temporary((chunks, 3), "int64")
    plan.launch(_summarise, Variant(), _Job(keys, count, chunk, summary), tasks=chunks, work=count * 16)
    places = plan.temporary((count,), "int32")
    sorting.sort(plan, "int64", keys, places, summary, chunk)
    return places
