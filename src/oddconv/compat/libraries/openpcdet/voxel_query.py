"""Voxel R-CNN's ball query through a dense grid of rows, in OpenPCDet's `pointnet2_stack_cuda`."""

import math

import torch
from torch import Tensor

from oddconv.compat.buffers import check_axes, check_integers, check_sizes, ranks_in_runs, require
from oddconv.compat.pointnet2 import squared_lengths, store_stack_balls
from oddconv.torch.widths import in_one_dtype

__all__ = ["voxel_query_wrapper"]

_CELLS = 1 << 21  # that a block of queries looks at


def _rows_around(cells: Tensor, grid: Tensor, reaches: tuple[int, int, int]) -> Tensor:
    """What `grid` holds around each of `cells` [m, 4], x fastest, with -1 outside it: [m, cells in a window]."""
    places = cells[:, :1]
    outside = torch.zeros_like(places, dtype=torch.bool)
    for axis, reach in enumerate(reaches, 1):
        size = grid.shape[axis]
        along = cells[:, axis, None, None] + torch.arange(-reach, reach + 1, device=cells.device)
        places = (places[..., None] * size + along.clamp(0, size - 1)).flatten(1)
        outside = (outside[..., None] | (along < 0) | (along >= size)).flatten(1)
    return grid.take(places).masked_fill_(outside, -1)


def voxel_query_wrapper(
    m: int,
    z: int,
    y: int,
    x: int,
    k: int,
    radius: float,
    z_reach: int,
    y_reach: int,
    x_reach: int,
    queries: Tensor,
    points: Tensor,
    cells: Tensor,
    grid: Tensor,
    out: Tensor,
) -> int:
    """The first k points that are at most `radius` from each query, among the cells within reach of its own.

    `cells` [m, 4] are the queries' (sample, z, y, x), and `grid` [B, z, y, x] holds a row of `points` or -1. Those rows
    go into `out` [m, k], padded as the stack layout's ball query pads.
    """
    reaches = z_reach, y_reach, x_reach
    check_axes("points", points, "N, 3")
    check_sizes(queries=(queries, (m, 3)), cells=(cells, (m, 4)), grid=(grid, (len(grid), z, y, x)), out=(out, (m, k)))
    check_integers(cells=cells, grid=grid)
    if min(reaches) < 0 or not radius >= 0 or min(k, z, y, x) < 1:
        raise ValueError(
            f"the ranges and the radius must be at least 0, and nsample and the grid's sizes at least 1, got "
            f"{reaches}, {radius}, {k} and {(z, y, x)}"
        )
    require((cells[:, 0] >= 0) & (cells[:, 0] < len(grid)), f"a cell's sample must be below {len(grid)}", cells[:, 0])
    points, queries = in_one_dtype(points=points, queries=queries)
    limit = points.new_tensor(radius).square()
    balls = torch.full((m, k), -1, device=out.device)
    step = _CELLS // math.prod(2 * reach + 1 for reach in reaches) + 1
    for first in range(0, m, step):
        around = _rows_around(cells[first : first + step].long(), grid, reaches)
        owners, places = (around >= 0).nonzero().unbind(1)
        rows = around[owners, places].long()
        require(rows < len(points), f"the grid must hold -1, or rows below the {len(points)} points", rows)
        near = (squared_lengths(points[rows] - queries[first + owners]) <= limit).nonzero()[:, 0]
        ranks = ranks_in_runs(owners[near])
        kept = near[ranks < k]
        balls[first + owners[kept], ranks[ranks < k]] = rows[kept]
    store_stack_balls(out, balls)
    return 1
