"""Converting between sites and their keys, in Triton. A key is a cell's flat index in the grid (batch, *extent).

`Surveyor` takes coords [n, 1 + rank] -> sorted keys [n], int64, their rows [n], and whether any site is invalid,
repeated or past the grid's end.

`e0` to `e3` are a grid's sizes; those past its rank are unused. `UPWARDS` means from the coarser grid to the finer.
"""

import functools

import torch
import triton.language as tl
from torch import Tensor

from oddconv.base.checks import Shape
from oddconv.kernels.gpu.common.phases import coarse_cell, fine_cell, tried_tap
from oddconv.kernels.gpu.launching import Long, Size, Tile, Tiles, blocks, device_function, kernel, split
from oddconv.kernels.gpu.positional import Positional
from oddconv.kernels.gpu.rulebook import sites

BLOCK = 256
NO_SITE = tl.constexpr(sites.NO_SITE)


@functools.lru_cache(64)
def extent_of(size: Shape) -> Shape:
    """A grid as a kernel's `e0` to `e3`."""
    return (*size, 1, 1, 1)[:4]


@device_function
def linked_cell(position: Tile, tap: Tile, size: Tile, A: tl.constexpr, UPWARDS: tl.constexpr) -> tuple[Tile, Tile]:
    """The cell that a tap links a position to along one axis, and whether there is one."""
    if UPWARDS:
        cell, inside = fine_cell(position, tl.cast(tap, tl.int64), size, A)
    else:
        cell, inside = coarse_cell(position, tl.cast(tap, tl.int64), size, A)
    return cell, inside


@device_function
def linked_key(
    site: Tile, live: Tile, step: Tile, extent: Tiles,
    AXES: tl.constexpr, RANK: tl.constexpr, UPWARDS: tl.constexpr, TRYING: tl.constexpr,
) -> Tile:  # fmt: skip
    """The key of the cell that a tap links each site to, in the grid of the first `RANK` axes.

    `step` counts the taps of those axes or, if `TRYING`, only the likely ones.
    """
    key = tl.zeros(live.shape, tl.int64)
    place = tl.full((), 1, tl.int64)
    found = live
    for axis in tl.static_range(RANK - 1, -1, -1):
        position = tl.load(site + 1 + axis, live, 0).to(tl.int64)
        attempt, step = split(step, AXES[axis].tries if TRYING else AXES[axis].kernel)
        tap = tried_tap(position, attempt.to(tl.int64), AXES[axis]) if TRYING else attempt
        cell, inside = linked_cell(position, tap, extent[axis], AXES[axis], UPWARDS)
        key += cell * place
        place *= extent[axis]
        found &= inside
    return tl.where(found, key + tl.load(site, live, 0).to(tl.int64) * place, NO_SITE)


@device_function
def store_site(coords: Tile, row: Tile, key: Tile, live: Tile, extent: Tiles, RANK: tl.constexpr) -> None:
    """Write the coordinates of keys. It divides in the keys' own type, which must hold the extent."""
    site = coords + row.to(tl.int64) * (RANK + 1)
    for axis in tl.static_range(RANK - 1, -1, -1):
        position, key = split(key, tl.cast(extent[axis], key.dtype))
        tl.store(site + 1 + axis, position, live)
    tl.store(site, key, live)


@kernel("coords")
def _encode_sites(
    coords: Tile, keys: Tile, findings: Tile, rows: Size, batch: Long, e0: Long, e1: Long, e2: Long, e3: Long,
    RANK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the keys of a block of sites, and validate the sites.

    `findings` starts as zeros, and holds: whether a site repeats, whether one is invalid, and for each axis how far the
    sites reach past its end.
    """
    extent = (e0, e1, e2, e3)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = row < rows
    site = coords + row.to(tl.int64) * (RANK + 1)
    findings += tl.zeros_like(row)
    key = tl.load(site, live, 0).to(tl.int64)
    invalid = (key < 0) | (key >= batch)
    for axis in tl.static_range(RANK):
        position = tl.load(site + 1 + axis, live, 0).to(tl.int64)
        key = key * extent[axis] + position
        invalid |= position < 0
        tl.atomic_max(findings + 2 + axis, position - extent[axis] + 1, position >= extent[axis], sem="relaxed")
    tl.atomic_max(findings + 1, invalid.to(tl.int64), live & invalid, sem="relaxed")
    tl.store(keys + row, key, live)


@kernel()
def _find_repeats(keys: Tile, findings: Tile, rows: Size, BLOCK: tl.constexpr) -> None:
    """Set `findings[0]` if two neighbours among the sorted keys are equal."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = row + 1 < rows
    repeats = tl.load(keys + row, live, 0) == tl.load(keys + row + 1, live, 1)
    tl.atomic_max(findings, tl.max(repeats.to(tl.int64), 0), sem="relaxed")


class Surveyor:
    """Sorts and checks a caller's sites."""

    def __init__(self, rank: int) -> None:
        self._encode_sites = Positional(_encode_sites.configure(RANK=rank, BLOCK=BLOCK), steady=("keys", "findings"))
        self._find_repeats = Positional(_find_repeats.configure(BLOCK=BLOCK), steady=("keys", "findings"))

    def __call__(self, coords: Tensor, batch: int, size: Shape) -> sites.Survey:
        rows = coords.shape[0]
        programs = blocks(rows, BLOCK)
        keys = coords.new_empty(rows, dtype=torch.int64)
        findings = keys.new_zeros(2 + len(size))
        self._encode_sites(programs, (coords.contiguous(), keys, findings), (rows, batch, *extent_of(size)))
        keys, order = keys.sort(stable=True)
        self._find_repeats(programs, (keys, findings), (rows,))
        repeated, invalid, *excess = findings.tolist()  # the one synchronisation
        extent = tuple(n + more for n, more in zip(size, excess, strict=True))
        return sites.Survey(keys, order, extent, bool(repeated), bool(invalid))
