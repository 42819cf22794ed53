"""A sparse tensor as a dense one: coords [n, 1 + rank], features [n, C] -> [N, C, *grid] or [N, *grid, C].

The output is cut into tiles of consecutive cells, and the rows of each tile are linked into a list. A task clears one
tile, and writes its rows while it is in cache. It writes them in order, so the last row of a site wins.
"""

import math
from typing import NamedTuple

from oddconv.base.sizes import choose, equal, least, most, volume
from oddconv.kernels.cpu.compiler.native import Floats, Int64s, Variant
from oddconv.kernels.cpu.rulebook.keys import Coords, coordinate, coords_in
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.zeros import clear

_TILE = 1 << 16  # elements
_FEWEST_CELLS = 64  # in a tile


class _Batches(NamedTuple):
    coords: Coords
    last: Int64s  # [1]: the largest batch index, and at least 0


def _find_last_batch(v: Variant, job: _Batches, index: int) -> None:
    last = 0
    for row in range(job.coords.rows):
        last = max(last, coordinate(job.coords, row, 0))
    job.last[0] = last


class _Tiles(NamedTuple):
    count: int  # type: ignore[assignment]
    per_item: int  # of the batch
    shift: int  # a tile has 2**shift cells
    cells: int  # of one item
    first_rows: Int64s  # [count]: each tile's first row, or -1
    next_rows: Int64s  # [n]: the next row in the same tile, or -1
    cell_of_row: Int64s  # [n]: in its item


class _Linking(NamedTuple):
    coords: Coords
    rank: int
    batch: int
    grid: Int64s
    lenient: int
    tiles: _Tiles
    outside: Int64s  # [1]: the first row that is outside the grid, or -1


def _link(v: Variant, job: _Linking, index: int) -> None:
    tiles = job.tiles
    for tile in range(tiles.count):
        tiles.first_rows[tile] = -1
    job.outside[0] = -1
    for row in range(job.coords.rows - 1, -1, -1):
        item = coordinate(job.coords, row, 0)
        is_wrong = item < 0 or item >= job.batch
        is_past = False
        cell = 0
        for axis in range(job.rank):
            position = coordinate(job.coords, row, 1 + axis)
            is_wrong |= position < 0
            is_past |= position >= job.grid[axis]
            cell = cell * job.grid[axis] + min(max(position, 0), job.grid[axis] - 1)
        if is_past and job.lenient:
            continue
        if is_wrong or is_past:
            job.outside[0] = row
        elif tiles.count:
            tile = item * tiles.per_item + (cell >> tiles.shift)
            tiles.cell_of_row[row] = cell
            tiles.next_rows[row] = tiles.first_rows[tile]
            tiles.first_rows[tile] = row


class _Writing(NamedTuple):
    tiles: _Tiles
    features: Floats  # as integers of the same width, so that only the width makes a variant
    channels: int
    channels_last: int
    out: Floats


def _write(v: Variant, job: _Writing, tile: int) -> None:
    tiles = job.tiles
    out = job.out + tile // tiles.per_item * tiles.cells * job.channels
    first = tile % tiles.per_item << tiles.shift
    length = min(1 << tiles.shift, tiles.cells - first)
    if job.channels_last:
        clear(out + first * job.channels, length * job.channels)
    else:
        for channel in range(job.channels):
            clear(out + channel * tiles.cells + first, length)
    cell_step = job.channels if job.channels_last else 1
    channel_step = 1 if job.channels_last else tiles.cells
    row = tiles.first_rows[tile]
    while row >= 0:
        source = job.features + row * job.channels
        target = out + tiles.cell_of_row[row] * cell_step
        for channel in range(job.channels):
            target[channel * channel_step] = source[channel]
        row = tiles.next_rows[row]


def _sizes(plan: Plan, coords: View, extent: View, rank: int) -> tuple[int, list[int]]:
    """The batch size and the grid. A batch size of -1 is the largest batch index plus one."""
    declared, *grid = (plan.read(extent, axis) for axis in range(1 + rank))
    message = f"an extent must be a batch size and {rank} positive grid sizes, got [{', '.join(['{}'] * (1 + rank))}]"
    plan.require((declared >= -1) & (least(*grid) > 0), message, declared, *grid)
    with plan.when(declared < 0):
        found = plan.temporary((1,), "int64")
        plan.launch(_find_last_batch, Variant(), _Batches(coords_in(coords), found), tasks=1, work=0)
        last = plan.read(found)
    return choose(declared < 0, last + 1, declared), grid


def to_dense(
    plan: Plan, coords: View, features: View, extent: View, *, rank: int, channels_last: bool, lenient: bool
) -> list[View]:
    """Record it. `extent` is (N, *grid). A site outside is an error, but `lenient` drops those past the far end."""
    rows, channels = features.shape
    batch, grid = _sizes(plan, coords, extent, rank)
    shape = (batch, *grid, channels) if channels_last else (batch, channels, *grid)
    braces = ", ".join(["{}"] * (1 + rank))
    fits = volume(most(size, 1) for size in shape) < 2**60
    plan.require(fits, f"the dense tensor of shape ({braces}, {{}}) is too large; use a smaller batch or grid", *shape)
    out = plan.output("dense", shape, features.dtype)

    cells = math.prod(grid)
    shift = most(_TILE // most(channels, 1), _FEWEST_CELLS).bit_length() - 1
    per_item = -(-cells >> shift)
    count = choose(equal(channels, 0), 0, batch * per_item)
    lists = (plan.temporary((size,), "int64") for size in (count, rows, rows))
    tiles = _Tiles(count, per_item, shift, cells, *lists)
    linking = _Linking(
        coords_in(coords), rank, batch, plan.integers(grid), lenient, tiles, plan.temporary((1,), "int64")
    )
    plan.launch(_link, Variant(), linking, tasks=1, work=0)
    row = plan.read(linking.outside)
    with plan.when(row >= 0):
        site = [plan.read(coords, row * (1 + rank) + axis) for axis in range(1 + rank)]
        message = f"indices: row {{}} is ({braces}), outside the grid ({braces}); drop such sites or enlarge the shape"
        plan.require(False, message, row, *site, batch, *grid)

    writing = _Writing(tiles, features.start, channels, channels_last, out.start)
    plan.launch(_write, Variant(f"int{8 * features.itemsize}"), writing, tasks=count, work=batch * cells * channels * 4)
    return [out]
