"""PV-RCNN++'s vector pool, in OpenPCDet's `pointnet2_stack_cuda`.

A query's neighbours are the points of its sample within `reach` on every axis, or within that distance if `kind` is 1.
They come by rising row. Functions that fill a buffer report how much room they need, and the caller tries again.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from oddconv.base.checks import expect_shape
from oddconv.compat.buffers import (
    add,
    check_axes,
    check_floats,
    check_integers,
    check_sizes,
    places_in_runs,
    ranks_in_runs,
    require,
    starts_of,
    store,
)
from oddconv.compat.pointnet2 import squared_lengths
from oddconv.ops.points.clouds import spans
from oddconv.torch.points import nearest, within
from oddconv.torch.widths import group_sums, in_one_dtype, widened

__all__ = [
    "query_stacked_local_neighbor_idxs_wrapper_stack",
    "query_three_nn_by_stacked_local_idxs_wrapper_stack",
    "vector_pool_grad_wrapper",
    "vector_pool_wrapper",
]

_BALL = 1
_SUM = 0
_FIRST = 1
_LONGEST_LIST = 1000
_FIRST_TRY = 64  # candidates for each query. One that has more is asked again, for `_GROWTH` times as many.
_GROWTH = 4
_CANDIDATES = 1 << 21  # in a block of queries


def _sample_neighbours(
    points: Tensor, queries: Tensor, reach: float, kind: int, most: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """`_neighbours` for one sample. A ball round the whole neighbourhood gives candidates for the exact test."""
    radius = reach * (1 if kind == _BALL else math.sqrt(3)) * (1 + 1e-5) + 1e-18
    limit = points.new_tensor(reach)
    waiting = torch.arange(len(queries) if len(points) else 0, device=points.device)
    k = _FIRST_TRY
    while len(waiting):
        unfinished = []
        for block in waiting.split(_CANDIDATES // k + 1):
            candidates = within(points, queries[block], radius, k)
            owners, places = (candidates >= 0).nonzero().unbind(1)
            rows = candidates[owners, places]
            offsets = points.index_select(0, rows) - queries.index_select(0, block[owners])
            near = squared_lengths(offsets) <= limit.square() if kind == _BALL else (offsets.abs() <= limit).all(1)
            finished = (candidates[:, -1] < 0) | (owners[near].bincount(minlength=len(block)) >= most)
            unfinished.append(block[~finished])
            kept = (near & finished[owners]).nonzero()[:, 0]
            kept = kept[ranks_in_runs(owners[kept]) < most]
            yield block[owners[kept]], rows[kept]
        waiting = torch.cat(unfinished)
        k = min(k * _GROWTH, len(points) + 1)


def _neighbours(
    points: Tensor, counts: Tensor, queries: Tensor, query_counts: Tensor, reach: float, kind: int, most: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each query's first `most` neighbours, as blocks of (queries, rows). A query's are one run in one block."""
    check_axes("points", points, "N, 3")
    check_axes("queries", queries, "M, 3")
    check_axes("counts", counts, "B")
    expect_shape("query_counts", query_counts.shape, counts.shape, "one for each sample")
    check_integers(counts=counts, query_counts=query_counts)
    if not 0 < reach < math.inf:
        raise ValueError(f"max_neighbour_distance must be positive and finite, got {reach}")
    samples = spans("counts", counts.cpu().numpy(), "points", len(points))
    query_samples = spans("query_counts", query_counts.cpu().numpy(), "queries", len(queries))
    for own, asked in zip(samples, query_samples, strict=True):
        for owners, rows in _sample_neighbours(points[own], queries[asked], reach, kind, most):
            yield owners + asked.start, rows + own.start


def _append(buffer: Tensor, used: int, values: Tensor) -> int:
    """Write as many of `values` as fit after the `used` rows of `buffer`. Returns the rows that all would use."""
    room = buffer[used : used + len(values)]
    room.copy_(values[: len(room)])
    return used + len(values)


def query_stacked_local_neighbor_idxs_wrapper_stack(
    points: Tensor,
    counts: Tensor,
    queries: Tensor,
    query_counts: Tensor,
    lists: Tensor,
    extents: Tensor,
    total: Tensor,
    mean_length: int,
    reach: float,
    k: int,
    kind: int,
) -> int:
    """List each query's neighbours: at most 1000, and at most k if that is positive.

    Their rows go into `lists` [M * mean_length], each list's start and length into `extents` [M, 2], and the sum of the
    lengths into `total` [1].
    """
    check_sizes(lists=(lists, (len(queries) * mean_length,)), extents=(extents, (len(queries), 2)), total=(total, (1,)))
    points, queries = in_one_dtype(points=points, queries=queries)
    most = min(k, _LONGEST_LIST) if k > 0 else _LONGEST_LIST
    used = 0
    extents.zero_()
    for owners, rows in _neighbours(points, counts, queries, query_counts, reach, kind, most):
        listed, lengths = owners.unique_consecutive(return_counts=True)
        extents[listed] = torch.stack([starts_of(lengths) + used, lengths], 1).to(extents.dtype)
        used = _append(lists, used, rows)
    total.fill_(used)
    return 0


def query_three_nn_by_stacked_local_idxs_wrapper_stack(
    points: Tensor,
    queries: Tensor,
    centres: Tensor,
    out: Tensor,
    squares: Tensor,
    lists: Tensor,
    extents: Tensor,
    m: int,
    cells: int,
) -> int:
    """For each of `centres` [m, cells, 3], the three nearest of its query's list, and their squared distances.

    Missing ones repeat the nearest. With none, they are -1 and infinity.
    """
    check_sizes(queries=(queries, (m, 3)), centres=(centres, (m, cells, 3)), extents=(extents, (m, 2)))
    check_axes("lists", lists, "L")
    check_integers(lists=lists, extents=extents)
    starts, lengths = extents.long().unbind(1)
    fits = (starts >= 0) & (lengths >= 0) & (starts + lengths <= len(lists))
    require(fits, f"a list must start and end within the {len(lists)} listed rows", starts + lengths)
    firsts = starts.repeat_interleave(lengths)
    rows = lists[firsts + places_in_runs(lengths, len(firsts))].long()
    require((rows >= 0) & (rows < len(points)), f"a listed row must be from 0 to below the {len(points)} points", rows)
    # Each list is a sample of its own, whose queries are its centres.
    own_centres = torch.full_like(lengths, cells)
    places, found = nearest(points[rows], centres.flatten(0, 1), 3, counts=lengths, query_counts=own_centres)
    missing = places < 0
    rows = torch.cat([rows, rows.new_full((1,), -1)])
    store(out, rows[torch.where(missing, places[:, :1], places)].view(m, cells, 3))
    store(squares, torch.where(missing, found[:, :1], found).view(m, cells, 3))
    return 0


def _cells(offsets: Tensor, reach: float, grid: tuple[int, int, int]) -> Tensor:
    """The cell of each of `offsets` [n, 3], z fastest. As in the original, only that number is clamped."""
    limit = offsets.new_tensor(reach)
    x, y, z = ((offsets + limit) / (limit * 2 / offsets.new_tensor(grid))).floor().long().unbind(1)
    return ((x * grid[1] + y) * grid[2] + z).clamp_(0, math.prod(grid) - 1)


def _first_of_each(keys: Tensor) -> Tensor:
    """The places, in rising order, at which a value of `keys` first occurs."""
    ordered, order = keys.sort(stable=True)
    return order[ranks_in_runs(ordered) == 0].sort().values


def _cell_width(pooled: Tensor, cells: int, channels: int) -> int:
    """The channels of each cell of `pooled` [M, cells * width], onto which the features' `channels` are folded."""
    width = pooled.shape[1] // max(cells, 1)
    if not width or width * cells != pooled.shape[1] or channels % width or not channels:
        raise ValueError(
            f"each of the {cells} cells must get a number of channels that divides the features' {channels}, got "
            f"{pooled.shape[1]} in all"
        )
    return width


def vector_pool_wrapper(
    points: Tensor,
    counts: Tensor,
    features: Tensor,
    queries: Tensor,
    query_counts: Tensor,
    out: Tensor,
    out_offsets: Tensor,
    cell_counts: Tensor,
    triples: Tensor,
    x_cells: int,
    y_cells: int,
    z_cells: int,
    reach: float,
    use_xyz: int,
    room: int,
    k: int,
    kind: int,
    mode: int,
) -> int:
    """Pool the neighbours in each cell of a grid round each query: their sum in mode 0, and the first in mode 1.

    The features go into `out` [M, cells * width], folded so that channel i lands on i mod width, where in mode 1 the
    last stays. The offsets from the query go into `out_offsets` [M, cells * 3] if `use_xyz`, and the number of points
    into `cell_counts` [M, cells]. All three arrive zeroed. A query uses at most k points if that is positive.

    Returns:
        How many points were used. Each has its (row, query, cell) in `triples` [room, 3], if they fit.
    """
    grid = x_cells, y_cells, z_cells
    cells = math.prod(grid)
    if mode not in (_SUM, _FIRST) or min(grid) < 1:
        raise ValueError(f"pooling_type must be 0 or 1, and the grid at least 1 on each axis, got {mode!r} and {grid}")
    m = len(queries)
    check_axes("features", features, f"{len(points)}, C")
    check_axes("the output", out, f"{m}, C")
    check_sizes(
        offsets=(out_offsets, (m, 3 * cells)), cell_counts=(cell_counts, (m, cells)), triples=(triples, (room, 3))
    )
    check_floats(out=out, offsets=out_offsets)
    width = _cell_width(out, cells, features.shape[1])
    folds = widened(features.detach()).unflatten(1, (-1, width))
    folded = folds.sum(1) if mode == _SUM else folds[:, -1]
    points, queries = in_one_dtype(points=points, queries=queries)
    most = k if k > 0 else math.inf
    used = 0
    for owners, rows in _neighbours(
        points, counts, queries, query_counts, reach, kind, most if mode == _SUM else math.inf
    ):
        offsets = points[rows] - queries[owners]
        keys = owners * cells + _cells(offsets, reach, grid)
        if mode == _FIRST:
            kept = _first_of_each(keys)
            kept = kept[ranks_in_runs(owners[kept]) < most]
            rows, offsets, keys = rows[kept], offsets[kept], keys[kept]
        filled, groups, sizes = keys.unique(return_inverse=True, return_counts=True)
        cell_counts.view(-1)[filled] = sizes.to(cell_counts.dtype)
        out.view(-1, width)[filled] = group_sums(folded[rows], groups, len(filled)).to(out.dtype)
        if use_xyz:
            out_offsets.view(-1, 3)[filled] = group_sums(offsets, groups, len(filled)).to(out_offsets.dtype)
        used = _append(triples, used, torch.stack([rows, keys // cells, keys % cells], 1))
    return used


def vector_pool_grad_wrapper(grad: Tensor, cell_counts: Tensor, triples: Tensor, out: Tensor) -> int:
    """Add each cell's `grad`, over its count, to its points in `out` [N, C]. Overwritten channels get it too."""
    check_axes("cell_counts", cell_counts, "M, cells")
    check_axes("the gradient", grad, f"{len(cell_counts)}, C")
    check_axes("triples", triples, "T, 3")
    check_axes("the output", out, "N, C")
    check_integers(triples=triples)
    width = _cell_width(grad, cell_counts.shape[1], out.shape[1])
    limits = len(out), *cell_counts.shape
    require((triples >= 0) & (triples < triples.new_tensor(limits)), f"a triple must be below {limits}", triples)
    rows, owners, cells = triples.long().unbind(1)
    shares = widened(grad.detach().unflatten(1, (-1, width))[owners, cells]) / cell_counts[owners, cells, None].clamp(
        min=1
    )
    add(out, group_sums(shares, rows, len(out)).repeat(1, out.shape[1] // width))
    return 1
