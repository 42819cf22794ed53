"""A stable radix sort of non-negative 64-bit keys. It skips the bits that all keys share, and most of a grid's are."""

from typing import NamedTuple

import numpy as np

from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.native import Int32s, Int64s, Variant, address, lowest_bit
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.launch import Launch
from oddconv.ops.checks import Array
from oddconv.ops.rulebook import check_row_count

_DIGIT = 10  # bits
_VALUES = 1 << _DIGIT


class _Job(NamedTuple):
    keys: Int64s
    spare_keys: Int64s
    rows: Int32s  # null if repeated keys are to be dropped instead
    spare_rows: Int32s
    size: int
    distinct: Int64s  # [1]


class _Scratch(NamedTuple):
    places: Int32s  # [_VALUES]


def _sort(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    keys, next_keys, rows, next_rows, places = job.keys, job.spare_keys, job.rows, job.spare_rows, scratch.places
    varying = 0
    for i in range(job.size):
        varying |= keys[i] ^ keys[0]
        if address(rows):
            rows[i] = i
    while varying:
        shift, start = lowest_bit(varying), 0
        for digit in range(_VALUES):
            places[digit] = 0
        for i in range(job.size):
            places[keys[i] >> shift & _VALUES - 1] += 1
        for digit in range(_VALUES):
            places[digit], start = start, start + places[digit]
        for i in range(job.size):
            key = keys[i]
            place = places[key >> shift & _VALUES - 1]
            places[key >> shift & _VALUES - 1], next_keys[place] = place + 1, key
            if address(rows):
                next_rows[place] = rows[i]
        keys, next_keys, rows, next_rows = next_keys, keys, next_rows, rows
        varying &= ~(_VALUES - 1 << shift)
    distinct, previous = 0, -1
    for i in range(job.size):
        key = keys[i]
        if address(rows):
            job.keys[i], job.rows[i] = key, rows[i]
        else:
            job.keys[distinct] = key
        distinct, previous = distinct + (key != previous), key
    job.distinct[0] = distinct


def sort(keys: Array, rows: Array | None, team: Team) -> int:
    """Sort in place, and return the number of distinct keys.

    `rows` receives each key's old place. Without it, the distinct keys are moved to the front.
    """
    job = _Job(
        size=check_row_count(len(keys)),
        keys=keys,
        spare_keys=buffers.empty(keys.shape, np.int64),
        rows=rows,
        spare_rows=None if rows is None else buffers.empty(keys.shape, np.int32),
        distinct=np.empty(1, np.int64),
    )
    Launch(_sort, Variant(), job, _Scratch(places=_VALUES)).run(team, tasks=1, work=0)
    return int(job.distinct[0])
