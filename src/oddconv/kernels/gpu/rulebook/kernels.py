"""The three launches of a rulebook: reach the outputs' keys, decode them, and look every tap up.

Look-ups are binary searches of the sorted keys, made in the outputs' sorted order so that a warp's searches
stay together. Nothing here needs an atomic. `e0` to `e3` are a grid's sizes; those past its rank are unused.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu import sites
from oddconv.kernels.gpu.common.phases import axes_of, coarse_cell, fine_cell, tried_tap
from oddconv.kernels.gpu.launching import Configured, Long, Size, Tile, Tiles, blocks, device_function, kernel, split
from oddconv.ops.checks import Shape
from oddconv.ops.rulebook import Rulebook, RulebookProblem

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
    real = wanted != _NO_SITE
    below = tl.zeros_like(output)  # how many keys are known to be smaller
    for halving in range(halvings):
        probe = below + (1 << (halvings - 1 - halving))
        smaller = tl.load(keys + probe - 1, real & (probe <= inputs), _NO_SITE) < wanted
        below = tl.where(smaller, probe, below)
    found = tl.load(keys + below, real & (below < inputs), -1) == wanted
    source = below if key_rows is None else tl.load(key_rows + below, found, 0).to(tl.int32)
    source = tl.where(tap == centre, output, tl.where(found, source, -1))
    tl.store(table + tap.to(tl.int64) * outputs + output, source, live)


class _Extent(NamedTuple):
    e0: int
    e1: int
    e2: int
    e3: int


def _extent_of(size: Shape) -> _Extent:
    return _Extent._make(size + (1,) * (4 - len(size)))


class Plan(NamedTuple):
    steps: int  # taps that are tried for each input
    centre: int
    reach_keys: Configured
    decode_keys: Configured
    search: Configured


def plan_build(p: RulebookProblem) -> Plan:
    axes, reads_finer = axes_of(p.window), sites.reads_finer(p)
    steps = math.prod(axis.tries for axis in axes) if reads_finer else p.window.taps
    return Plan(
        steps=steps,
        centre=sites.centre_tap(p),
        reach_keys=_reach_keys.configure(AXES=axes, STEPS=steps, UPWARDS=not reads_finer, BLOCK=_BLOCK),
        decode_keys=_decode_keys.configure(RANK=p.window.rank, BLOCK=_BLOCK),
        search=_search.configure(AXES=axes, TAPS=p.window.taps, UPWARDS=reads_finer, BLOCK=_BLOCK),
    )


def _reach(plan: Plan, p: RulebookProblem, coords: Tensor) -> Tensor:
    keys = coords.new_empty(plan.steps * (p.rows + 1), dtype=torch.int64)
    programs = plan.steps * blocks(p.rows + 1, _BLOCK)
    plan.reach_keys.enqueue(programs, _extent_of(p.out_size), coords=coords.contiguous(), keys=keys, rows=p.rows)
    return keys


def _decode(plan: Plan, p: RulebookProblem, keys: Tensor, dtype: torch.dtype) -> Tensor:
    rows = keys.shape[0]
    coords = keys.new_empty((rows, p.window.rank + 1), dtype=dtype)
    plan.decode_keys.enqueue(blocks(rows, _BLOCK), _extent_of(p.out_size), keys=keys, coords=coords, rows=rows)
    return coords


def _look_up(plan: Plan, p: RulebookProblem, index: sites.Index, outputs: Tensor, order: Tensor | None) -> Tensor:
    taps, count = p.window.taps, outputs.shape[0]
    table = outputs.new_empty((taps, count), dtype=torch.int32)
    plan.search.enqueue(
        taps * blocks(count, _BLOCK),
        _extent_of(index.extent),
        coords=outputs.contiguous(),
        order=order,
        keys=index.keys,
        key_rows=index.rows,
        table=table,
        outputs=count,
        inputs=p.rows,
        halvings=p.rows.bit_length(),
        centre=plan.centre,
    )
    return table


def build(p: RulebookProblem, coords: Tensor, targets: Tensor | None = None) -> Rulebook:
    plan = plan_build(p)
    steps = sites.Steps(
        reach=functools.partial(_reach, plan),
        decode=functools.partial(_decode, plan),
        look_up=functools.partial(_look_up, plan),
    )
    return sites.build(p, coords, targets, steps)
