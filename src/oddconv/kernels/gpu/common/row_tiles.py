"""Tiles of rows and channels, for the sparse kernels in which no channels mix."""

from typing import NamedTuple

import triton.language as tl

from oddconv.kernels.gpu.launching import Tile, blocks, device_function, split, tile


class RowTiles(NamedTuple):
    channels: int
    rows: int  # in a tile
    lanes: int

    @staticmethod
    def of(channels: int) -> "RowTiles":
        lanes = tile(channels, 8, 64)
        return RowTiles(channels, 1024 // lanes, lanes)

    def programs(self, rows: int) -> int:
        return blocks(rows, self.rows) * blocks(self.channels, self.lanes)


@device_function
def own_tile(CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr) -> tuple[Tile, Tile]:
    """The row indices [ROWS] and channel indices [LANES] of this program's tile."""
    block, index = split(tl.program_id(0), (CHANNELS + LANES - 1) // LANES)
    return index * ROWS + tl.arange(0, ROWS), block * LANES + tl.arange(0, LANES)


@device_function
def cells(row: Tile, exists: Tile, channel: Tile, CHANNELS: tl.constexpr) -> tuple[Tile, Tile]:
    """The element offsets [rows, channels] of a tile in a contiguous matrix, and the mask of those that exist."""
    return row.to(tl.int64)[:, None] * CHANNELS + channel[None, :], exists[:, None] & (channel < CHANNELS)[None, :]
