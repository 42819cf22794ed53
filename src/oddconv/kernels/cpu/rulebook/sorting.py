"""A stable, parallel radix sort of keys that are not negative, in two large launches.

keys [chunks, chunk_step], int32 or int64 -> the same array sorted, and optionally each key's old place.

The keys come in chunks. First each chunk is put in order of its keys' leading digit. Then a task takes a run of
digits with about its share of the keys, collects those from every chunk, and radix-sorts them inside its cache.
"""

from typing import NamedTuple

from oddconv.base.sizes import LARGEST, most
from oddconv.kernels.cpu.compiler.native import Int32s, Int64s, Variant, address, lowest_bit
from oddconv.kernels.cpu.compiler.translate import inline, routine
from oddconv.kernels.cpu.rulebook.keys import KeyWidth, Numbers, require_row_count
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View

_DIGIT = 10  # bits
_VALUES = 1 << _DIGIT
_KEY_WORK = 256  # multiply-adds in the time that a launch spends on one key

COUNT, LEAST, GREATEST = range(3)  # the columns of a summary of chunks
_SURVEY, _PART, _FINISH, _COUNT = range(4)  # the stages of a sort


class _Items(NamedTuple):
    keys: Numbers
    rows: Int32s  # null if repeated keys are to be dropped instead


class _Job(NamedTuple):
    items: _Items
    parted: _Items
    spare: _Items
    summary: Int64s  # [chunks, 3]
    chunks: int
    chunk_step: int
    total: int
    least: int
    shift: int  # of the leading digit, in a key less the least
    starts: Int32s  # [chunks, _VALUES + 1]: where each digit starts in its chunk
    runs: Int64s  # [chunks, 2]


class _Scratch(NamedTuple):
    places: Int32s  # [_VALUES]


@inline
def _moved(items: _Items, by: int) -> _Items:
    return _Items(items.keys + by, items.rows + (by if address(items.rows) else 0))


@routine
def _by_digit(source: _Items, target: _Items, count: int, least: int, shift: int, places: Int32s) -> None:
    """One pass of a counting sort. It leaves in `places` where each digit ends."""
    start = 0
    for digit in range(_VALUES):
        places[digit] = 0
    for i in range(count):
        places[source.keys[i] - least >> shift & _VALUES - 1] += 1
    for digit in range(_VALUES):
        places[digit], start = start, start + places[digit]
    for i in range(count):
        key = source.keys[i]
        place = places[key - least >> shift & _VALUES - 1]
        places[key - least >> shift & _VALUES - 1] = place + 1
        target.keys[place] = key
        if address(source.rows):
            target.rows[place] = source.rows[i]


@routine
def _keys_before(job: _Job, digit: int) -> int:
    count = 0
    for chunk in range(job.chunks):
        count += job.starts[chunk * (_VALUES + 1) + digit]
    return count


@routine
def _first_digit(job: _Job, task: int) -> int:
    low, high = 0, _VALUES
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if _keys_before(job, middle) < task * job.total // job.chunks else (low, middle)
    return low


@inline
def _part(job: _Job, chunk: int) -> None:
    first = chunk * job.chunk_step
    count = job.summary[3 * chunk + COUNT]
    starts = job.starts + chunk * (_VALUES + 1)
    for i in range(first, first + count if address(job.items.rows) else 0):
        job.items.rows[i] = i
    starts[0] = 0
    _by_digit(_moved(job.items, first), _moved(job.parted, first), count, job.least, job.shift, starts + 1)


@inline
def _finish(job: _Job, task: int, places: Int32s) -> None:
    low, high = _first_digit(job, task), _first_digit(job, task + 1)
    begin = _keys_before(job, low)
    least = job.least + (low << job.shift)
    count = 0
    varying = 0
    out = _moved(job.items, begin)
    spare = _moved(job.spare, begin)
    for chunk in range(job.chunks):
        piece = _moved(job.parted, chunk * job.chunk_step)
        starts = job.starts + chunk * (_VALUES + 1)
        for i in range(starts[low], starts[high]):
            out.keys[count] = piece.keys[i]
            if address(out.rows):
                out.rows[count] = piece.rows[i]
            varying = varying | (piece.keys[i] - least) ^ (out.keys[0] - least)
            count = count + 1
    source, target = out, spare
    while varying:
        shift = lowest_bit(varying)
        _by_digit(source, target, count, least, shift, places)
        source, target, varying = target, source, varying & ~(_VALUES - 1 << shift)
    distinct = 0
    previous = -1
    for i in range(count):
        key = source.keys[i]
        if address(out.rows):
            out.keys[i], out.rows[i] = key, source.rows[i]
        else:
            out.keys[distinct] = key
        distinct = distinct + (key != previous)
        previous = key
    job.runs[2 * task] = begin
    job.runs[2 * task + 1] = distinct


@inline
def _survey(job: _Job) -> None:
    total = 0
    least = LARGEST
    greatest = 0
    for chunk in range(job.chunks):
        total += job.summary[3 * chunk + COUNT]
        least = min(least, job.summary[3 * chunk + LEAST])
        greatest = max(greatest, job.summary[3 * chunk + GREATEST])
    job.runs[0] = total
    job.runs[1] = min(least, greatest)
    job.runs[2] = greatest


@inline
def _count(job: _Job) -> None:
    distinct = 0
    for run in range(job.chunks):
        distinct += job.runs[2 * run + 1]
    job.runs[2 * job.chunks] = distinct


class _Step(NamedTuple):
    job: _Job
    stage: int


def _sort(v: Variant, step: _Step, index: int, scratch: _Scratch) -> None:
    """The stages are one task, so that they are compiled together."""
    if step.stage == _SURVEY:
        _survey(step.job)
    elif step.stage == _PART:
        _part(step.job, index)
    elif step.stage == _FINISH:
        _finish(step.job, index, scratch.places)
    else:
        _count(step.job)


class Sorted(NamedTuple):
    """What a sort found. The sorted keys are cut into one run for each chunk, and equal keys are in the same run."""

    runs: View  # [chunks, 2], int64: where each run starts, and how many of its keys are distinct
    total: int  # keys
    distinct: int


def sort(plan: Plan, dtype: str, keys: View, rows: View | None, summary: View, chunk_step: int) -> Sorted:
    """Record a sort, in place, of the chunks that start every `chunk_step` keys. They end up together at the front.

    Args:
        dtype: That of the keys, int32 or int64.
        keys: [n], none of them negative.
        rows: [n], int32, which receives each key's old place. Without it, a run's distinct keys are moved to its front.
        summary: [chunks, 3], int64: each chunk's `COUNT` of keys, its `LEAST` and its `GREATEST`. An empty chunk has
            `LARGEST` and 0.
    """
    chunks = summary.shape[0]
    room = keys.shape[0]
    runs = plan.temporary((2 * chunks + 3,), "int64")  # at first the totals, and at last one more after the runs

    def record(stage: int, job: _Job, tasks: int, work: int) -> None:
        plan.launch(_sort, Variant(dtype), _Step(job, stage), tasks=tasks, work=work, scratch=_Scratch(places=_VALUES))

    items = _Items(keys, rows)
    job = _Job(items, items, items, summary, chunks, chunk_step, total=0, least=0, shift=0, starts=runs, runs=runs)
    record(_SURVEY, job, tasks=1, work=0)
    total, least, greatest = (plan.read(runs, index) for index in range(3))
    require_row_count(plan, total)
    more_keys = plan.temporary((room + total,), dtype)
    more_rows = None if rows is None else plan.temporary((room + total,), "int32")
    job = job._replace(
        parted=_Items(more_keys, more_rows),
        spare=_Items(*(None if x is None else x.start + room * x.itemsize for x in (more_keys, more_rows))),
        total=total,
        least=least,
        shift=most((greatest - least).bit_length() - _DIGIT, 0),
        starts=plan.temporary((chunks, _VALUES + 1), "int32"),
    )
    record(_PART, job, tasks=chunks, work=total * _KEY_WORK)
    record(_FINISH, job, tasks=chunks, work=total * _KEY_WORK)
    record(_COUNT, job, tasks=1, work=0)
    return Sorted(View.dense(runs.start, (chunks, 2), "int64"), total, plan.read(runs, 2 * chunks))


def sort_either(
    plan: Plan, width: KeyWidth, keys: int, room: int, rows: View | None, summary: View, chunk_step: int
) -> Sorted:
    """`sort` for the `room` keys at the address `keys`, whose width each call decides."""
    both = [
        sort(plan, v.dtype, View.dense(keys, (room,), v.dtype), rows, summary, chunk_step) for v in width.variants(plan)
    ]
    runs = sum(each.runs.start for each in both)  # those of the sort that is skipped are 0
    return Sorted(
        runs=View.dense(runs, both[0].runs.shape, "int64"),
        total=sum(each.total for each in both),
        distinct=sum(each.distinct for each in both),
    )
