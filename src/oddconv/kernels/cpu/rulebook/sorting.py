"""A stable, parallel radix sort of keys that are not negative, in two launches.

keys [chunks, chunk_step], int32 or int64 -> the same array sorted, and optionally each key's old place.

The keys come in chunks. First each chunk is put in order of its keys' leading digit. Then a task takes a run of
digits with about its share of the keys, collects those from every chunk, and radix-sorts them inside its cache.
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.native import Int32s, Int64s, Variant, address, lowest_bit
from oddconv.kernels.cpu.compiler.translate import inline, routine
from oddconv.kernels.cpu.rulebook.keys import Numbers
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.launch import Launch
from oddconv.ops.rulebook import check_row_count

_DIGIT = 10  # bits
_VALUES = 1 << _DIGIT
_KEY_WORK = 256  # multiply-adds in the time that a launch spends on one key

COUNT, LEAST, GREATEST = range(3)  # the columns of a summary of chunks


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


class _Step(NamedTuple):
    job: _Job
    finishing: int


def _sort(v: Variant, step: _Step, index: int, scratch: _Scratch) -> None:
    if step.finishing:
        _finish(step.job, index, scratch.places)
    else:
        _part(step.job, index)


def sort(v: Variant, keys: Array, rows: Array | None, summary: Array, chunk_step: int, team: Team) -> Array:
    """Sort in place the chunks that start every `chunk_step` keys. `summary` has each one's size and range.

    The result has a row for each of some consecutive runs of the sorted keys: where it starts, and how many of its
    keys are distinct. `rows` receives each key's old place. Without it, a run's distinct keys are moved to its front.
    """
    counts, leasts, greatests = summary.T.tolist()
    total = check_row_count(sum(counts))
    least = min(leasts, default=0)
    runs = np.empty((len(summary), 2), np.int64)

    def room(size: int) -> _Items:
        return _Items(buffers.empty((size,), v.dtype), None if rows is None else buffers.empty((size,), np.int32))

    job = _Job(
        items=_Items(keys, rows),
        parted=room(len(keys)),
        spare=room(total),
        summary=summary,
        chunks=len(summary),
        chunk_step=chunk_step,
        total=total,
        least=least,
        shift=max((max(greatests, default=0) - least).bit_length() - _DIGIT, 0),
        starts=buffers.empty((len(summary), _VALUES + 1), np.int32),
        runs=runs,
    )
    for finishing in (False, True):
        launch = Launch(_sort, Variant(v.dtype), _Step(job, finishing), _Scratch(places=_VALUES))
        launch.run(team, tasks=len(summary), work=total * _KEY_WORK)
    return runs
