"""Sites as sorted 64-bit keys, and the sites that a strided or transposed layer reaches."""

import math
from typing import NamedTuple

import numpy as np

from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.native import (
    Int32s,
    Int64s,
    Variant,
    address,
)
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.sorting import sort
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.launch import Launch
from oddconv.kernels.cpu.simd.vector import (
    LOOK_AHEAD,
)
from oddconv.ops.checks import Array, Shape
from oddconv.ops.indices import Indices
from oddconv.ops.memory import check_fits
from oddconv.ops.rulebook import RulebookProblem

SENTINELS = LOOK_AHEAD  # keys above all others after the last, so that a cursor can look ahead
_CHUNK = 4096
_RECENT = 4096  # entries in the table that drops most repeated keys before they are sorted
_OUTSIDE, _UNSORTED = 1, 2


class Coords(NamedTuple):
    """An int32 or int64 array [rows, 1 + rank]; the pointer of the other width is null."""

    narrow: Int32s
    wide: Int64s
    row_step: int
    axis_step: int
    rows: int


def _coords(array: Array) -> Coords:
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    narrow, wide = (array, None) if array.itemsize == 4 else (None, array)
    return Coords(narrow, wide, array.strides[0] // array.itemsize, array.strides[1] // array.itemsize, len(array))


@inline
def _read(c: Coords, row: int, axis: int) -> int:
    cell = row * c.row_step + axis * c.axis_step
    value: int = c.wide[cell] if address(c.wide) else c.narrow[cell]
    return value


class _Encode(NamedTuple):
    coords: Coords
    order: Int32s  # the row behind each key; null for each its own
    limits: Int64s  # [1 + rank]
    steps: Int64s  # [1 + rank]
    origin: int
    keys: Int64s
    flags: Int64s  # [tasks]


def _encode(v: Variant, job: _Encode, index: int) -> None:
    outside, unsorted, previous = False, False, -1
    for i in range(max(index * _CHUNK - 1, 0), min((index + 1) * _CHUNK, job.coords.rows)):
        key, row = job.origin, job.order[i] if address(job.order) else i
        for axis in range(v.rank + 1):
            position = _read(job.coords, row, axis)
            outside |= (position < 0) | (position >= job.limits[axis])
            key += position * job.steps[axis]
        unsorted |= key <= previous
        job.keys[i] = previous = key
    job.flags[index] = outside * _OUTSIDE + unsorted * _UNSORTED


class Keys(NamedTuple):
    """Keys in rising order, with `SENTINELS` after them. Equal keys are in the order of their rows."""

    keys: Array
    rows: Array | None  # each key's row, or None if they were in order already
    repeats: bool

    def distinct(self) -> "Keys":
        """Only the first row of each site."""
        if self.rows is None or not self.repeats:
            return self
        first = np.append(True, self.keys[1:] != self.keys[:-1])
        first[-SENTINELS:] = True
        return Keys(self.keys[first], self.rows[first], False)


def sorted_keys(sites: Indices, limits: Shape, steps: Shape, origin: int, team: Team) -> Keys | None:
    """`origin + coords @ steps`, sorted. None if some coordinate is negative or reaches its limit.

    The keys differ from window to window, but their order does not, so the sites keep it and are sorted once.
    """
    count, rows = len(sites.array), sites.known.get("sorted rows")
    keys, flags = buffers.empty((count + SENTINELS,), np.int64), np.empty(-(-count // _CHUNK), np.int64)
    job = _Encode(
        coords=_coords(sites.array),
        order=rows,
        limits=np.array(limits, np.int64),
        steps=np.array(steps, np.int64),
        origin=origin,
        keys=keys,
        flags=flags,
    )
    Launch(_encode, Variant(rank=len(limits) - 1), job).run(team, tasks=len(flags), work=count * 128)
    keys[count:] = 2**63 - 1
    found = int(np.bitwise_or.reduce(flags))
    if found & _OUTSIDE:
        return None
    if rows is not None or not found:
        return Keys(keys, rows, repeats=bool(found))
    rows = buffers.empty(keys.shape, np.int32)
    repeats = sort(keys[:count], rows, team) < count
    sites.known["sorted rows"] = rows
    return Keys(keys, rows, repeats)


class _Reach(NamedTuple):
    coords: Coords
    axes: Int64s  # [rank, 5]: kernel, stride, padding, dilation, output size
    transposed: int
    most: int  # outputs that one site can reach
    keys: Int64s  # [tasks, _CHUNK * most]
    counts: Int64s  # [tasks]


class _Scratch(NamedTuple):
    recent: Int64s  # [_RECENT]
    keys: Int64s  # [most]: one site's, over the axes so far
    longer: Int64s


def _reach(v: Variant, job: _Reach, index: int, scratch: _Scratch) -> None:
    recent, keys, longer = scratch
    for slot in range(_RECENT):
        recent[slot] = -1
    out, stored = job.keys + index * _CHUNK * job.most, 0
    for row in range(index * _CHUNK, min((index + 1) * _CHUNK, job.coords.rows)):
        keys[0], count = _read(job.coords, row, 0), 1
        for axis in range(v.rank):
            a, position, grown = job.axes + 5 * axis, _read(job.coords, row, axis + 1), 0
            for tap in range(a[0]):
                shift = tap * a[3] - a[2]
                reached, rest = (position * a[1] + shift, 0) if job.transposed else divmod(position - shift, a[1])
                if (rest == 0) & (reached >= 0) & (reached < a[4]):
                    for i in range(count):
                        longer[grown + i] = keys[i] * a[4] + reached
                    grown += count
            keys, longer, count = longer, keys, grown
        for i in range(count):
            slot = keys[i] * 0x2545F4914F6CDD1D >> 40 & _RECENT - 1
            out[stored] = keys[i]
            stored += recent[slot] != keys[i]
            recent[slot] = keys[i]
    job.counts[index] = stored


class _Decode(NamedTuple):
    keys: Int64s
    size: Int64s
    coords: Coords


def _decode(v: Variant, job: _Decode, index: int) -> None:
    for row in range(index * _CHUNK, min((index + 1) * _CHUNK, job.coords.rows)):
        key = job.keys[row]
        for axis in range(v.rank, -1, -1):
            key, position = divmod(key, job.size[axis - 1]) if axis else (0, key)
            if address(job.coords.wide):
                job.coords.wide[row * (v.rank + 1) + axis] = position
            else:
                job.coords.narrow[row * (v.rank + 1) + axis] = position


def reached_sites(p: RulebookProblem, coords: Array, team: Team) -> Array:
    """Every site of the output grid that some tap links to one of `coords`, in sorted order."""
    w, v, transposed = p.window, Variant(rank=p.window.rank), p.kind == "transposed"
    periods = [1 if transposed else s // math.gcd(s, d) for s, d in zip(w.stride, w.dilation, strict=True)]
    most = math.prod(-(-k // period) for k, period in zip(w.kernel, periods, strict=True))
    tasks = -(-len(coords) // _CHUNK)
    check_fits("the list of output sites", (len(coords), most), 8)
    found, counts = buffers.empty((len(coords) * most,), np.int64), np.empty(tasks, np.int64)
    axes = np.array(list(zip(w.kernel, w.stride, w.pad_begin, w.dilation, p.out_size, strict=True)), np.int64)
    job = _Reach(coords=_coords(coords), axes=axes, transposed=transposed, most=most, keys=found, counts=counts)
    reach = Launch(_reach, v, job, _Scratch(recent=_RECENT, keys=most, longer=most))
    reach.run(team, tasks=tasks, work=len(coords) * (most + 16) * 64)
    parts = [found[i * _CHUNK * most :][:count] for i, count in enumerate(counts.tolist())]
    keys = np.concatenate([found[:0], *parts], out=buffers.empty((sum(map(len, parts)),), np.int64))
    keys = keys[: sort(keys, None, team)]
    sites = buffers.empty((len(keys), w.rank + 1), p.dtype)
    decode = _Decode(keys=keys, size=np.array(p.out_size, np.int64), coords=_coords(sites))
    Launch(_decode, v, decode).run(team, tasks=-(-len(keys) // _CHUNK), work=len(keys) * 512)
    return sites
