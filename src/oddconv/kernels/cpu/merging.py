"""Merging the rows of equal sites: coords [n, axes], features [n, C] -> distinct sorted coords [m, axes], y [m, C].

The rows may come in two parts, which count as one after the other. A row's key is one more than the row-major number
of its cell in the smallest grid that holds them all, or 0 if it has a negative index. The keys are sorted, and each run
of equal ones is reduced in the order of its rows.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

from oddconv.base.sizes import LARGEST, Variable, equal
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Int64s, Variant, address
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.ordering import sort_keys
from oddconv.kernels.cpu.rulebook.keys import Coords, coordinate, coords_in
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import Plan, Write
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.vector import load_part, splat, store_part, where

Mode: TypeAlias = Literal["sum", "average", "max"]

_MODES = ("sum", "average", "max")
_SUM, _AVERAGE, _MAX = range(3)
_CHUNK = 512  # rows or sites in a task
_RUN = 256  # rows that are added one after another. A longer run would lose the low digits of its later rows.


class _Rows(NamedTuple):
    """Both parts. The second may have no rows."""

    coords: Coords
    features: Floats
    other_coords: Coords
    other_features: Floats
    count: int  # type: ignore[assignment]
    axes: int
    channels: int


@inline
def _index(rows: _Rows, row: int, axis: int) -> int:
    if row < rows.coords.rows:
        return coordinate(rows.coords, row, axis)
    return coordinate(rows.other_coords, row - rows.coords.rows, axis)


@inline
def _features(rows: _Rows, row: int) -> Floats:
    if row < rows.coords.rows:
        return rows.features + row * rows.channels
    return rows.other_features + (row - rows.coords.rows) * rows.channels


@inline
def _copy_site(rows: _Rows, row: int, out: Coords, site: int) -> None:
    for axis in range(rows.axes):
        if address(out.wide):
            out.wide[site * rows.axes + axis] = _index(rows, row, axis)
        else:
            out.narrow[site * rows.axes + axis] = _index(rows, row, axis)


class _Keying(NamedTuple):
    rows: _Rows
    highest: Int64s  # [axes]
    keys: Int64s
    facts: Int64s  # [3]: the first row with a negative index or -1, the largest index, and whether the keys fit


def _make_keys(v: Variant, job: _Keying, index: int) -> None:
    rows = job.rows
    for axis in range(rows.axes):
        job.highest[axis] = 0
    job.facts[0] = -1
    for row in range(rows.count - 1, -1, -1):
        signs = 0
        for axis in range(rows.axes):
            signs |= _index(rows, row, axis)
        job.keys[row] = signs >= 0
        if signs < 0:
            job.facts[0] = row
            continue
        for axis in range(rows.axes):
            job.highest[axis] = max(job.highest[axis], _index(rows, row, axis))
    job.facts[1] = 0
    job.facts[2] = False
    room = LARGEST
    for axis in range(rows.axes):
        if job.highest[axis] >= room:
            return
        room //= job.highest[axis] + 1
        job.facts[1] = max(job.facts[1], job.highest[axis])
    job.facts[2] = True
    for row in range(rows.count):
        if job.keys[row]:
            cell = 0
            for axis in range(rows.axes):
                cell = cell * (job.highest[axis] + 1) + _index(rows, row, axis)
            job.keys[row] = cell + 1


class _Runs(NamedTuple):
    keys: Int64s  # [count], sorted
    order: Int32s  # [count]: their rows
    count: int  # type: ignore[assignment]
    starts: Int32s  # [sites + 1]: where each site's rows start in `order`
    site_of_row: Int32s  # or null
    sites: Int64s  # [1]


def _find_runs(v: Variant, job: _Runs, index: int) -> None:
    sites = 0
    previous = 0
    for place in range(job.count):
        job.starts[sites] = place
        sites += job.keys[place] != previous
        previous = job.keys[place]
        if address(job.site_of_row):
            job.site_of_row[job.order[place]] = sites - 1
    job.starts[sites] = job.count
    job.sites[0] = sites


class _Reducing(NamedTuple):
    rows: _Rows
    order: Int32s
    starts: Int32s
    mode: int
    out_coords: Coords
    out: Floats
    counts: Int32s  # or null


@inline
def _joined(mode: int, a: Any, b: Any) -> Any:
    """The sum, or the maximum. A NaN is kept."""
    return where((a < b) | (b != b), b, a) if mode == _MAX else a + b


def _reduce(v: Variant, job: _Reducing, index: int) -> None:
    rows = job.rows
    for site in range(index * _CHUNK, min((index + 1) * _CHUNK, job.out_coords.rows)):
        first = job.starts[site]
        end = job.starts[site + 1]
        _copy_site(rows, job.order[first], job.out_coords, site)
        if address(job.counts):
            job.counts[site] = end - first
        for channel in range(0, rows.channels, v.lanes):
            left = rows.channels - channel
            result = splat(v, 0)
            for start in range(first, end, _RUN):
                run = load_part(v, _features(rows, job.order[start]) + channel, left)
                for place in range(start + 1, min(start + _RUN, end)):
                    run = _joined(job.mode, run, load_part(v, _features(rows, job.order[place]) + channel, left))
                result = run if start == first else _joined(job.mode, result, run)
            if job.mode == _AVERAGE:
                result = result / splat(v, end - first)
            store_part(v, job.out + site * rows.channels + channel, result, left)


class _Comparing(NamedTuple):
    rows: _Rows
    differ: Int64s  # [1], which any task may set


def _compare(v: Variant, job: _Comparing, index: int) -> None:
    """A negative index counts as a difference, so that the general way reports it."""
    rows = job.rows
    differences = 0
    for row in range(index * _CHUNK, min((index + 1) * _CHUNK, rows.coords.rows)):
        for axis in range(rows.axes):
            mine = coordinate(rows.coords, row, axis)
            differences |= mine ^ coordinate(rows.other_coords, row, axis) | mine >> 63
    if differences:
        job.differ[0] = 1


class _Adding(NamedTuple):
    rows: _Rows
    out_coords: Coords
    out: Floats


def _add(v: Variant, job: _Adding, index: int) -> None:
    rows = job.rows
    first = index * _CHUNK
    end = min(first + _CHUNK, rows.coords.rows)
    for row in range(first, end):
        _copy_site(rows, row, job.out_coords, row)
    for at in range(first * rows.channels, end * rows.channels, v.lanes):
        left = end * rows.channels - at
        total = load_part(v, rows.features + at, left) + load_part(v, rows.other_features + at, left)
        store_part(v, job.out + at, total, left)


class _Merge:
    """The steps of a merge, to be recorded in order: `group`, `outputs`, `reduce`. Features share one dtype."""

    def __init__(self, plan: Plan, coords: View, features: View, other_coords: View, other_features: View) -> None:
        self.plan = plan
        self.coords = coords
        self.v = Variant(features.dtype, lanes=host().vector_bytes // features.itemsize)
        self.rows = _Rows(
            coords=coords_in(coords),
            features=features,
            other_coords=coords_in(other_coords),
            other_features=other_features,
            count=coords.shape[0] + other_coords.shape[0],
            axes=coords.shape[1],
            channels=features.shape[1],
        )

    def group(self, site_of_row: View | None = None) -> int:
        """Returns the number of sites. With `site_of_row`, a row with a negative index gets -1, and is no error."""
        plan = self.plan
        count = self.rows.count
        plan.require(count < 2**31 - 1, "fewer than 2**31 rows can be merged, got {}; split the batch", count)
        keying = _Keying(self.rows, *(plan.temporary((size,), "int64") for size in (self.rows.axes, count, 3)))
        plan.launch(_make_keys, Variant(self.v.dtype), keying, tasks=1, work=0)
        negative, largest, keys_fit = (plan.read(keying.facts, fact) for fact in range(3))
        if site_of_row is None:
            plan.require(negative < 0, "indices: row {} has a negative index, outside the grid; drop it", negative)
        plan.require(keys_fit, "the sites' grid is too large for 64-bit keys; use a smaller shape or larger voxels")
        if self.coords.dtype == "int32":
            message = "the index {} does not fit the first tensor's int32; give both int64 indices"
            plan.require(largest < 2**31, message, largest)
        self._order = sort_keys(plan, keying.keys)
        self._starts = plan.temporary((count + 1,), "int32")
        runs = _Runs(keying.keys, self._order, count, self._starts, site_of_row, plan.temporary((1,), "int64"))
        plan.launch(_find_runs, Variant(), runs, tasks=1, work=0)
        return plan.read(runs.sites)

    def outputs(self, sites: int) -> list[View]:
        return [
            self.plan.output("out_coords", (sites, self.rows.axes), self.coords.dtype),
            self.plan.output("y", (sites, self.rows.channels), self.v.dtype),
        ]

    def reduce(self, mode: Mode, out_coords: View, y: View, counts: View | None = None) -> None:
        job = _Reducing(self.rows, self._order, self._starts, _MODES.index(mode), coords_in(out_coords), y, counts)
        work = self.rows.count * (self.rows.channels + 32) * 8
        self.plan.launch(_reduce, self.v, job, tasks=-(-y.shape[0] // _CHUNK), work=work)


def _of_one_part(plan: Plan, coords: View, features: View) -> _Merge:
    return _Merge(plan, coords, features, coords.part(0, 0, 0), features)


def coalesce(plan: Plan, coords: View, features: View) -> list[View]:
    """Record the sum of each site's rows. Returns the sites and the sums."""
    merge = _of_one_part(plan, coords, features)
    outputs = merge.outputs(merge.group())
    merge.reduce("sum", *outputs)
    return outputs


def scatter(plan: Plan, coords: View, features: View, *, mode: Mode) -> list[View]:
    """Record a reduction of each site's rows, without those that have a negative index.

    Returns the sites, their features, and in int32 each row's site or -1 and each site's number of rows.
    """
    merge = _of_one_part(plan, coords, features)
    site_of_row = plan.output("site_of_row", coords.shape[:1], "int32")
    sites = merge.group(site_of_row)
    out_coords, y = merge.outputs(sites)
    counts = plan.output("counts", (sites,), "int32")
    merge.reduce(mode, out_coords, y, counts)
    return [out_coords, y, site_of_row, counts]


def add(plan: Plan, coords: View, features: View, other_coords: View, other_features: View) -> list[View]:
    """Record the sum of two tensors: row by row if their sites are identical, and otherwise on their sorted union."""
    merge = _Merge(plan, coords, features, other_coords, other_features)
    rows = coords.shape[0]
    tasks = -(-rows // _CHUNK)
    as_many = equal(rows, other_coords.shape[0])
    flag = plan.temporary((1,), "int64")
    plan.steps.append(Write(flag.start, 1 - as_many))
    with plan.when(as_many):
        plan.launch(_compare, Variant(features.dtype), _Comparing(merge.rows, flag), tasks=tasks, work=rows * 128)
    differ = plan.read(flag)
    sites = Variable("sites")
    plan.let(sites, rows)
    with plan.when(differ):
        plan.let(sites, merge.group())
    out_coords, y = merge.outputs(sites)
    with plan.when(differ):
        merge.reduce("sum", out_coords, y)
    with plan.when(1 - differ):
        work = rows * (merge.rows.channels + 16) * 8
        plan.launch(_add, merge.v, _Adding(merge.rows, coords_in(out_coords), y), tasks=tasks, work=work)
    return [out_coords, y]
