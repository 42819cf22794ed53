"""The output sites of a strided or transposed layer, in sorted order.

coords [n, 1 + rank] -> the outputs' keys [m], int64, and coords [m, 1 + rank].

Each input marks the cells that it reaches in a bitmap of the output grid, and the marks are then listed in order, so
nothing is sorted. Marks and counts are integer atomics, whose results do not depend on the order of arrival. A grid
too large for a bitmap has the reached keys written out and sorted instead.

A bitmap is int32: its pages of words, then the number of marks on each page, and then their total.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from oddconv.base.checks import Shape
from oddconv.base.window import Window
from oddconv.kernels.gpu.common.phases import axes_of
from oddconv.kernels.gpu.launching import Long, Size, Tile, Tiles, blocks, device_function, kernel, split
from oddconv.kernels.gpu.positional import Positional
from oddconv.kernels.gpu.rulebook.keys import BLOCK, extent_of, linked_key, store_site
from oddconv.ops.rulebook import RulebookProblem

MOST_CELLS = 2**28  # in a bitmap, which then takes 32 MiB until the sites are listed
_WORDS = 256  # of 32 cells, in a page: the part of a bitmap that has one count, and that one program lists
_AT_ONCE = 2048  # counts that a program reads in one step


@kernel("coords")
def _mark_cells(
    coords: Tile, bitmap: Tile, rows: Size, cells: Size, pages: Size, e0: Long, e1: Long, e2: Long, e3: Long,
    AXES: tl.constexpr, STEPS: tl.constexpr, UPWARDS: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Set the bit of each output cell that a block of inputs reaches through one tap, and count the new bits.

    The bitmap starts as zeros. Of all threads that mark a cell, exactly one finds it unmarked, and counts it.
    """
    RANK: tl.constexpr = len(AXES)
    step, block = split(tl.program_id(0), STEPS)
    row = block * BLOCK + tl.arange(0, BLOCK)
    site = coords + row.to(tl.int64) * (RANK + 1)
    key = linked_key(site, row < rows, step, (e0, e1, e2, e3), AXES, RANK, UPWARDS, not UPWARDS)
    reached = (key >= 0) & (key < cells)
    cell = tl.where(reached, key, 0).to(tl.int32)
    one = tl.full((BLOCK,), 1, tl.int32)
    bit = one << (cell & 31)
    before = tl.atomic_or(bitmap + (cell >> 5), bit, reached, sem="relaxed")
    is_new = reached & ((before & bit) == 0)
    counts = bitmap + pages * WORDS
    tl.atomic_add(counts + cell // (32 * WORDS), one, is_new, sem="relaxed")
    tl.atomic_add(counts + pages, tl.sum(is_new.to(tl.int32), 0), sem="relaxed")


@device_function
def _count_bits(word: Tile) -> Tile:
    """Population count of uint32 words. Triton's back ends each name it differently, and the interpreter lacks it."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    word = (word + (word >> 4)) & 0x0F0F0F0F
    word += word >> 8
    return ((word + (word >> 16)) & 63).to(tl.int32)


@device_function
def _list_page(
    bitmap: Tile, counts: Tile, page: Tile, keys: Tile, coords: Tile, extent: Tiles,
    RANK: tl.constexpr, WORDS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Write the keys and coordinates of one page's marked cells, after those of all earlier pages."""
    if tl.load(counts + page) > 0:  # most pages of a scan's grid are empty
        earlier = tl.zeros((AT_ONCE,), tl.int32)
        for first_page in range(0, page, AT_ONCE):
            other = first_page + tl.arange(0, AT_ONCE)
            earlier += tl.load(counts + other, other < page, 0)
        place = page * WORDS + tl.arange(0, WORDS)
        word = tl.load(bitmap + place).to(tl.uint32, bitcast=True)
        count = _count_bits(word)
        first = tl.sum(earlier, 0) + tl.cumsum(count, 0) - count
        for turn in range(tl.max(count, 0)):  # each takes the lowest mark off every word
            live = turn < count
            lower = word - live.to(tl.uint32)
            key = place * 32 + _count_bits(lower & (lower ^ word))
            tl.store(keys + first + turn, key, live)
            store_site(coords, first + turn, key, live, extent, RANK)
            word &= lower


@kernel()
def _list_cells(
    bitmap: Tile, keys: Tile, coords: Tile, pages: Size, e0: Long, e1: Long, e2: Long, e3: Long,
    RANK: tl.constexpr, WORDS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """List the marked cells, one page for each program.

    Each program sums the earlier pages' counts itself, which is quicker than launching a prefix sum.
    """
    counts = bitmap + pages * WORDS
    _list_page(bitmap, counts, tl.program_id(0), keys, coords, (e0, e1, e2, e3), RANK, WORDS, AT_ONCE)


@kernel("coords")
def _reach_keys(
    coords: Tile, keys: Tile, rows: Size, e0: Long, e1: Long, e2: Long, e3: Long,
    AXES: tl.constexpr, STEPS: tl.constexpr, UPWARDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write the key that each tap reaches from each input. `keys` is [steps, rows + 1]; the last column is NO_SITE."""
    RANK: tl.constexpr = len(AXES)
    step, block = split(tl.program_id(0), STEPS)
    row = block * BLOCK + tl.arange(0, BLOCK)
    site = coords + row.to(tl.int64) * (RANK + 1)
    key = linked_key(site, row < rows, step, (e0, e1, e2, e3), AXES, RANK, UPWARDS, not UPWARDS)
    tl.store(keys + step.to(tl.int64) * (rows + 1) + row, key, row <= rows)


@kernel()
def _decode_keys(
    keys: Tile, coords: Tile, rows: Size, e0: Long, e1: Long, e2: Long, e3: Long,
    RANK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    store_site(coords, row, tl.load(keys + row, row < rows, 0), row < rows, (e0, e1, e2, e3), RANK)


class Outputs:
    """Gives the sorted keys and the coordinates of the sites that a window reaches, `upwards` onto a finer grid."""

    def __init__(self, window: Window, upwards: bool) -> None:
        axes = axes_of(window)
        self._steps = window.taps if upwards else math.prod(axis.tries for axis in axes)  # taps tried for each input
        mark_cells = _mark_cells.configure(AXES=axes, STEPS=self._steps, UPWARDS=upwards, WORDS=_WORDS, BLOCK=BLOCK)
        list_cells = _list_cells.configure(warps=8, RANK=window.rank, WORDS=_WORDS, AT_ONCE=_AT_ONCE)
        self._mark_cells = Positional(mark_cells, steady=("bitmap",))
        self._list_cells = Positional(list_cells, steady=("bitmap", "keys"))
        reach_keys = _reach_keys.configure(AXES=axes, STEPS=self._steps, UPWARDS=upwards, BLOCK=BLOCK)
        self._reach_keys = Positional(reach_keys, steady=("keys",))
        self._decode_keys = Positional(_decode_keys.configure(RANK=window.rank, BLOCK=BLOCK), steady=("keys",))

    def __call__(self, p: RulebookProblem, coords: Tensor) -> tuple[Tensor, Tensor]:
        cells = p.batch * math.prod(p.out_size)
        if 0 < cells <= MOST_CELLS:
            return self._marked(coords.contiguous(), extent_of(p.out_size), cells)
        return self._sorted(coords.contiguous(), extent_of(p.out_size))

    def _marked(self, coords: Tensor, extent: Shape, cells: int) -> tuple[Tensor, Tensor]:
        rows, columns = coords.shape
        pages = blocks(cells, 32 * _WORDS)
        bitmap = coords.new_zeros(pages * (_WORDS + 1) + 1, dtype=torch.int32)
        self._mark_cells(self._steps * blocks(rows, BLOCK), (coords, bitmap), (rows, cells, pages, *extent))
        total = int(bitmap[-1].item())  # the one synchronisation
        keys = coords.new_empty(total, dtype=torch.int64)
        made = coords.new_empty(total, columns)
        self._list_cells(pages if total else 0, (bitmap, keys, made), (pages, *extent))
        return keys, made

    def _sorted(self, coords: Tensor, extent: Shape) -> tuple[Tensor, Tensor]:
        rows, columns = coords.shape
        reached = coords.new_empty(self._steps * (rows + 1), dtype=torch.int64)
        self._reach_keys(self._steps * blocks(rows + 1, BLOCK), (coords, reached), (rows, *extent))
        keys = torch.unique(reached)[:-1]  # the one synchronisation
        total = keys.shape[0]
        made = coords.new_empty(total, columns)
        self._decode_keys(blocks(total, BLOCK), (keys, made), (total, *extent))
        return keys, made
