"""Letting a layer read every row of a site that repeats, as a model's `Rulebook` node does with `lenient`=2.

The rows of each such site are merged into one new row, which is appended to the features. The table is rewritten to
point to it, so the layers' kernels need not know of duplicates.

    first rows, table [taps, m] -> `group_rows` -> `Groups`, and the table rewritten
    features [n, C], `Groups` -> `append_merged` -> features [n + groups, C]
    pooled sums [m, C], table, `Groups` -> `divide_by_counts` -> averages

Each of the three records its steps, and has a twin that ends in `_now` and runs them on arrays.
"""

import functools
from typing import Generic, TypeVar

import numpy as np
from typing_extensions import NamedTuple

from oddconv.base.checks import Array
from oddconv.base.sizes import choose, volume
from oddconv.dispatch.options import team
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Variant
from oddconv.kernels.cpu.rulebook.bounding import bounding_box, checked_extent
from oddconv.kernels.cpu.rulebook.first_rows import FirstRows, first_rows
from oddconv.kernels.cpu.rulebook.inputs import SitesArgument
from oddconv.kernels.cpu.rulebook.keys import KeyWidth, require_row_count
from oddconv.kernels.cpu.rulebook.pairs import Table
from oddconv.kernels.cpu.rulebook.site_keys import Numbering, sorted_keys
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.tile import plain
from oddconv.kernels.cpu.simd.vector import load_first, splat, store_first, where
from oddconv.ops.bounds import row_major_steps
from oddconv.ops.rulebook import NO_CENTRE
from oddconv.ops.sites import Sites

_Integers = TypeVar("_Integers", View, Array)

_TASK_ROWS = 1024
_ENTRY_WORK = 32  # multiply-adds in the time that an entry of a table takes
_FLOAT_WORK = 8


class Groups(NamedTuple, Generic[_Integers]):
    """The rows of the sites that repeat, in int32."""

    rows: _Integers  # site after site
    ends: _Integers  # [groups]: where each site's rows end


class _Grouping(NamedTuple):
    order: Int32s  # the rows, sorted by site
    starts: Int32s  # [sites + 1]: where each site starts in that order
    sites: int
    rows: Int32s
    ends: Int32s
    renamed: Int32s  # [n]: the row to read in place of a site's first, and -1 for its others


def _group(v: Variant, job: _Grouping, index: int) -> None:
    groups = 0
    listed = 0
    for site in range(job.sites):
        begin = job.starts[site]
        end = job.starts[site + 1]
        first = job.order[begin]
        job.renamed[first] = first
        if end - begin > 1:
            for i in range(begin, end):
                job.rows[listed] = job.order[i]
                job.renamed[job.order[i]] = -1
                listed += 1
            job.renamed[first] = job.starts[job.sites] + groups
            job.ends[groups] = listed
            groups += 1


class _Renaming(NamedTuple):
    table: Table
    renamed: Int32s
    is_submanifold: int  # if so, only a site's first row reads through these taps


def _rename(v: Variant, job: _Renaming, tap: int) -> None:
    t = job.table
    entries = t.entries + tap * t.out_rows
    for i in range(t.out_rows):
        is_read = 0 <= entries[i] < t.rows and not (job.is_submanifold and job.renamed[i] < 0)
        entries[i] = job.renamed[entries[i]] if is_read else -1


def group_rows(plan: Plan, sites: FirstRows, table: View, centre: int) -> Groups[View]:
    """Record the groups, as the outputs `rows` and `ends`, and the table's rewriting. If no site repeats, nothing runs.

    A submanifold layer, which has a `centre` tap, reads merged rows only through the taps before that.
    """
    taps, out_rows = table.shape
    count = sites.every.length
    rows = plan.output("rows", (count - sites.distinct.length + sites.repeated,), "int32")
    ends = plan.output("ends", (sites.repeated,), "int32")
    with plan.when(sites.repeated):
        require_row_count(plan, count + sites.repeated)
        renamed = plan.temporary((count,), "int32")
        grouping = _Grouping(sites.every.rows, sites.starts, sites.distinct.length, rows, ends, renamed)
        plan.launch(_group, Variant(), grouping, tasks=1, work=count * _ENTRY_WORK)
        is_submanifold = centre > NO_CENTRE
        tasks = choose(is_submanifold, centre, taps)
        renaming = _Renaming(Table(table, taps, out_rows, count), renamed, is_submanifold)
        plan.launch(_rename, Variant(), renaming, tasks=tasks, work=tasks * out_rows * _ENTRY_WORK)
    return Groups(rows, ends)


class _Merging(NamedTuple):
    features: Floats
    count: int  # type: ignore[assignment]  # their rows
    channels: int
    rows: Int32s
    ends: Int32s
    groups: int
    takes_max: int
    out: Floats


def _merge(v: Variant, job: _Merging, index: int) -> None:
    for row in range(index * _TASK_ROWS, min((index + 1) * _TASK_ROWS, job.count + job.groups)):
        group = row - job.count
        begin = job.ends[group - 1] if group > 0 else 0
        end = job.ends[group] if group >= 0 else 0
        first = job.rows[begin] if group >= 0 else row
        for j in range(0, job.channels, v.lanes):
            left = job.channels - j
            merged = load_first(v, job.features + (first * job.channels + j), left)
            for i in range(begin + 1, end):
                new = load_first(v, job.features + (job.rows[i] * job.channels + j), left)
                merged = where((merged >= new) | (merged != merged), merged, new) if job.takes_max else merged + new
            store_first(job.out + (row * job.channels + j), merged, left)


def append_merged(plan: Plan, features: View, groups: Groups[View], takes_max: int) -> View:
    """Record the output `extended`: the features, and then the sum or the maximum of each group's rows."""
    count, channels = features.shape
    total = count + groups.ends.shape[0]
    out = plan.output("extended", (total, channels), features.dtype)
    job = _Merging(features, count, channels, groups.rows, groups.ends, groups.ends.shape[0], takes_max, out)
    tasks = -(-total // _TASK_ROWS)
    plan.launch(_merge, plain(host(), features.dtype), job, tasks=tasks, work=total * channels * _FLOAT_WORK)
    return out


class _Averaging(NamedTuple):
    table: Table  # whose `rows` leaves out the merged ones
    ends: Int32s
    sums: Floats
    channels: int


def _average(v: Variant, job: _Averaging, index: int) -> None:
    t = job.table
    for row in range(index * _TASK_ROWS, min((index + 1) * _TASK_ROWS, t.out_rows)):
        count = 0
        for tap in range(t.taps):
            entry = t.entries[tap * t.out_rows + row]
            group = entry - t.rows
            count += entry >= 0 if group < 0 else job.ends[group] - (job.ends[group - 1] if group else 0)
        sums = job.sums + row * job.channels
        for j in range(0, job.channels, v.lanes):
            left = job.channels - j
            store_first(sums + j, load_first(v, sums + j, left) / splat(v, max(count, 1)), left)


def divide_by_counts(plan: Plan, sums: View, table: View, rows: int, ends: View) -> None:
    """Record the division of pooled `sums`, in place, by how many of the `rows` input rows are in each."""
    taps, out_rows = table.shape
    job = _Averaging(Table(table, taps, out_rows, rows), ends, sums, sums.shape[1])
    work = out_rows * (taps * _ENTRY_WORK + sums.shape[1] * _FLOAT_WORK)
    plan.launch(_average, plain(host(), sums.dtype), job, tasks=-(-out_rows // _TASK_ROWS), work=work)


def _argument(plan: Plan, name: str, dtype: str, *sizes: str) -> View:
    return View.dense(plan.argument(name), tuple(map(plan.argument, sizes)), dtype)


@functools.cache
def _grouper(rank: int) -> tuple[Executor, SitesArgument]:
    plan = Plan()
    sites = SitesArgument(plan, "coords", rank)
    bounds = bounding_box(plan, sites.input)
    extent = checked_extent(plan, bounds)
    width = KeyWidth.of(volume(extent), rank)
    keys = sorted_keys(plan, width, sites.input, Numbering(extent, row_major_steps(extent), origin=0, lows=bounds.low))
    table = _argument(plan, "table", "int32", "taps", "out_rows")
    group_rows(plan, first_rows(plan, width, keys), table, plan.argument("centre"))
    return Executor(plan), sites


def group_rows_now(sites: Sites, table: Array, centre: int) -> Groups[Array]:
    """`group_rows`, for a contiguous int32 table."""
    executor, argument = _grouper(len(sites.grid) - 1)
    taps, out_rows = table.shape
    arguments = argument.values(sites, sites.grid)
    outputs = executor(team(None), table=table, taps=taps, out_rows=out_rows, centre=centre, **arguments)
    return Groups(outputs["rows"], outputs["ends"])


@functools.cache
def _merger(dtype: str) -> Executor:
    plan = Plan()
    groups = Groups(_argument(plan, "rows", "int32"), _argument(plan, "ends", "int32", "groups"))
    append_merged(plan, _argument(plan, "features", dtype, "count", "channels"), groups, plan.argument("takes_max"))
    return Executor(plan)


def append_merged_now(features: Array, groups: Groups[Array], takes_max: bool) -> Array:
    """`append_merged`, for float32 or float64 features."""
    outputs = _merger(features.dtype.name)(
        team(None),
        features=np.require(features, features.dtype.name, ["C", "A"]),
        count=features.shape[0],
        channels=features.shape[1],
        rows=groups.rows,
        ends=groups.ends,
        groups=len(groups.ends),
        takes_max=takes_max,
    )
    return outputs["extended"]


@functools.cache
def _divider(dtype: str) -> Executor:
    plan = Plan()
    sums = _argument(plan, "sums", dtype, "out_rows", "channels")
    table = _argument(plan, "table", "int32", "taps", "out_rows")
    divide_by_counts(plan, sums, table, plan.argument("rows"), _argument(plan, "ends", "int32"))
    return Executor(plan)


def divide_by_counts_now(sums: Array, table: Array, rows: int, ends: Array) -> None:
    """`divide_by_counts`, for contiguous sums."""
    taps, out_rows = table.shape
    executor = _divider(sums.dtype.name)
    executor(
        team(None), sums=sums, channels=sums.shape[1], table=table, taps=taps, out_rows=out_rows, rows=rows, ends=ends
    )
