"""The three launches of a rulebook: reach the outputs' keys, decode them, and look every tap up.

Look-ups are binary searches of the sorted keys, made in the outputs' sorted order so that a warp's searches
stay together. Nothing here needs an atomic. `e0` to `e3` are a grid's sizes; those past its rank are unused.
"""

import math
from typing import TypedDict

import torch
import triton.language as tl
from torch import Tensor

from oddconv.dispatch.binding import Bound, Call, Run
from oddconv.kernels.gpu.common.phases import axes_of, coarse_cell, fine_cell, tried_tap
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import Long, Size, Tile, Tiles, blocks, device_function, kernel, split
from oddconv.kernels.gpu.rulebook import sites
from oddconv.ops.checks import Shape
from oddconv.ops.rulebook import Kind, RulebookProblem, reads_finer
from oddconv.ops.window import Window

_BLOCK = 256
_NO_SITE = tl.constexpr(sites.NO_SITE)


@device_function
def _linked_key(
    coords: Tile,
    row: Tile,
    live: Tile,
    step: Tile,
    extent: Tiles,
    AXES: tl.constexpr,
    UPWARDS: tl.constexpr,
    TRYING: tl.constexpr,
) -> Tile:
    """The key of the cell that a tap links each row to. `step` counts taps or, if `TRYING`, only the likely ones."""
    RANK: tl.constexpr = len(AXES)
    site = coords + row.to(tl.int64) * (RANK + 1)
    key, place = tl.zeros(row.shape, tl.int64), tl.full((), 1, tl.int64)
    found = live
    for axis in tl.static_range(RANK - 1, -1, -1):
        position = tl.load(site + 1 + axis, live, 0).to(tl.int64)
        attempt, step = split(step, AXES[axis].tries if TRYING else AXES[axis].kernel)
        tap = tried_tap(position, attempt.to(tl.int64), AXES[axis]) if TRYING else attempt.to(tl.int64)
        if UPWARDS:
            cell, inside = fine_cell(position, tap, extent[axis], AXES[axis])
        else:
            cell, inside = coarse_cell(position, tap, extent[axis], AXES[axis])
        key, place, found = key + cell * place, place * extent[axis], found & inside
    return tl.where(found, key + tl.load(site, live, 0).to(tl.int64) * place, _NO_SITE)


@kernel("coords")
def _reach_keys(
    coords: Tile, keys: Tile, rows: Size, e0: Long, e1: Long, e2: Long, e3: Long,
    AXES: tl.constexpr, STEPS: tl.constexpr, UPWARDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """keys is [steps, rows + 1]: the spare column makes sure that NO_SITE is among them."""
    step, block = split(tl.program_id(0), STEPS)
    row = block * BLOCK + tl.arange(0, BLOCK)
    key = _linked_key(coords, row, row < rows, step, (e0, e1, e2, e3), AXES, UPWARDS, not UPWARDS)
    tl.store(keys + step.to(tl.int64) * (rows + 1) + row, key, row <= rows)


@kernel()
def _decode_keys(
    keys: Tile,
    coords: Tile,
    rows: Size,
    e0: Long,
    e1: Long,
    e2: Long,
    e3: Long,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    extent = (e0, e1, e2, e3)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key, site = tl.load(keys + row, row < rows, 0), coords + row.to(tl.int64) * (RANK + 1)
    for axis in tl.static_range(RANK - 1, -1, -1):
        position, key = split(key, extent[axis])
        tl.store(site + 1 + axis, position, row < rows)
    tl.store(site, key, row < rows)


@device_function
def first_row(wanted: Tile, keys: Tile, key_rows: Tile, inputs: Tile, halvings: Tile) -> Tile:
    """The row of the first of the sorted `keys` that equals each wanted one, or -1."""
    real = wanted != _NO_SITE
    below = tl.zeros(wanted.shape, tl.int32)  # how many keys are known to be smaller
    for halving in range(halvings):
        probe = below + (1 << (halvings - 1 - halving))
        smaller = tl.load(keys + probe - 1, real & (probe <= inputs), _NO_SITE) < wanted
        below = tl.where(smaller, probe, below)
    found = tl.load(keys + below, real & (below < inputs), -1) == wanted
    source = below if key_rows is None else tl.load(key_rows + below, found, 0).to(tl.int32)
    return tl.where(found, source, -1)


@kernel("coords")
def _search(
    coords: Tile, order: Tile, keys: Tile, key_rows: Tile, table: Tile,
    outputs: Size, inputs: Size, halvings: Size, centre: Size, e0: Long, e1: Long, e2: Long, e3: Long,
    AXES: tl.constexpr, TAPS: tl.constexpr, UPWARDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tap, block = split(tl.program_id(0), TAPS)
    output = block * BLOCK + tl.arange(0, BLOCK)
    live = output < outputs
    if order is not None:
        output = tl.load(order + output, live, 0).to(tl.int32)
    wanted = _linked_key(coords, output, live, tap, (e0, e1, e2, e3), AXES, UPWARDS, False)
    source = first_row(wanted, keys, key_rows, inputs, halvings)
    source = tl.where(tap == centre, output, source)
    tl.store(table + tap.to(tl.int64) * outputs + output, source, live)


class _Extent(TypedDict):
    e0: int
    e1: int
    e2: int
    e3: int


def _extent_of(size: Shape) -> _Extent:
    e0, e1, e2, e3 = size + (1,) * (4 - len(size))
    return _Extent(e0=e0, e1=e1, e2=e2, e3=e3)


class Forward(Bound):
    def __init__(self, spec: tuple[Kind, Window, str], target: Target) -> None:
        kind, window, _ = spec
        axes, upwards = axes_of(window), reads_finer(kind)
        self._steps = math.prod(axis.tries for axis in axes) if upwards else window.taps  # taps tried for each input
        self._reach_keys = _reach_keys.configure(AXES=axes, STEPS=self._steps, UPWARDS=not upwards, BLOCK=_BLOCK)
        self._decode_keys = _decode_keys.configure(RANK=window.rank, BLOCK=_BLOCK)
        self._search = _search.configure(
            centre=sites.centre_tap(kind, window), AXES=axes, TAPS=window.taps, UPWARDS=upwards, BLOCK=_BLOCK
        )

    def reshape(self, call: Call) -> Run:
        p, steps = call.problem, sites.Steps(reach=self._reach, decode=self._decode, look_up=self._look_up)
        return lambda operands: sites.build(p, operands["coords"], operands.get("targets"), steps)

    def _reach(self, p: RulebookProblem, coords: Tensor) -> Tensor:
        rows = len(coords)
        keys = coords.new_empty(self._steps * (rows + 1), dtype=torch.int64)
        programs = self._steps * blocks(rows + 1, _BLOCK)
        self._reach_keys.enqueue(programs, _extent_of(p.out_size), coords=coords.contiguous(), keys=keys, rows=rows)
        return keys

    def _decode(self, p: RulebookProblem, keys: Tensor, dtype: torch.dtype) -> Tensor:
        rows = len(keys)
        coords = keys.new_empty((rows, p.window.rank + 1), dtype=dtype)
        self._decode_keys.enqueue(blocks(rows, _BLOCK), _extent_of(p.out_size), keys=keys, coords=coords, rows=rows)
        return coords

    def _look_up(self, p: RulebookProblem, index: sites.Index, outputs: Tensor, order: Tensor | None) -> Tensor:
        taps, count, inputs = p.window.taps, len(outputs), len(index.keys)
        table = outputs.new_empty((taps, count), dtype=torch.int32)
        self._search.enqueue(
            taps * blocks(count, _BLOCK),
            _extent_of(index.extent),
            coords=outputs.contiguous(),
            order=order,
            keys=index.keys,
            key_rows=index.rows,
            table=table,
            outputs=count,
            inputs=inputs,
            halvings=inputs.bit_length(),
        )
        return table
