"""Pooling points into rotated boxes, for OpenPCDet and mmcv.

A box is (x, y, z, dx, dy, dz, heading) about its centre, and its sides move out by `margin`. Points are taken by rising
row. Boxes meet points a block at a time, so that nothing has an entry for every pair. Results go into the caller's
tensors, which arrive zeroed.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from oddconv.base.checks import expect_shape
from oddconv.compat.buffers import add, check_axes, check_floats, check_integers, places_in_runs, require, starts_of
from oddconv.torch.boxes import contain_with_margin
from oddconv.torch.widths import group_sums, widened, widest

MAXIMUM = 0
MEAN = 1
_FLAGS = 1 << 22  # in a block of boxes by points


def _members(boxes: Tensor, points: Tensor, margin: float) -> Iterator[tuple[Tensor, Tensor]]:
    """For each block of boxes, the box and the row of each point in one of them, sorted by box and then by row."""
    step = _FLAGS // (len(points) + 1) + 1
    for first in range(0, len(boxes), step):
        owners, rows = contain_with_margin(boxes[first : first + step], points, margin).nonzero().unbind(1)
        yield owners + first, rows


def pool_points(points: Tensor, boxes: Tensor, features: Tensor, out: Tensor, empty: Tensor, margin: float) -> None:
    """Each box's first S points, over and over if it has fewer.

    Args:
        points: [B, N, 3].
        boxes: [B, M, 7].
        features: [B, N, C].
        out: [B, M, S, 3 + C], for each point's position and features. The rows of a box with no point stay.
        empty: [B, M], which gets 1 for a box with no point.
        margin: How far the boxes' sides move out.
    """
    check_axes("points", points, "B, N, 3")
    samples, count, _ = points.shape
    check_axes("boxes", boxes, f"{samples}, M, 7")
    check_axes("features", features, f"{samples}, {count}, C")
    check_axes("the output", out, f"{samples}, {boxes.shape[1]}, S, {3 + features.shape[2]}")
    expect_shape("empty", empty.shape, boxes.shape[:2], "one for each box")
    check_floats(out=out)
    places = torch.arange(out.shape[2], device=points.device)
    empty.fill_(1)
    for sample in range(samples):
        table = torch.cat([points[sample].detach().to(out.dtype), features[sample].detach().to(out.dtype)], 1)
        for owners, rows in _members(boxes[sample], points[sample], margin):
            filled, counts = owners.unique_consecutive(return_counts=True)
            out[sample, filled] = table[rows[starts_of(counts)[:, None] + places % counts[:, None]]]
            empty[sample, filled] = 0


def _cells(boxes: Tensor, points: Tensor, grid: tuple[int, ...]) -> Tensor:
    """The cell of each of `points` [n, 3] in its own row of `boxes` [n, 7], numbered with z fastest."""
    x, y, z = (points - boxes[:, :3]).unbind(1)
    cos = boxes[:, 6].cos()
    sin = boxes[:, 6].sin()
    local = torch.stack([x * cos + y * sin, y * cos - x * sin, z], 1)
    sides = boxes[:, 3:6]
    counts = torch.tensor(grid, device=points.device)
    cells = ((local + sides / 2) / (sides / counts)).clamp_(min=0).minimum(counts - 1).long()
    return (cells[:, 0] * grid[1] + cells[:, 1]) * grid[2] + cells[:, 2]


def _maxima(values: Tensor, rows: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each group's maxima [count, C], and the lowest of `rows` that has each. NaN and -inf never win: 0 and -1."""
    none = torch.iinfo(torch.int64).max
    spread = groups[:, None].expand_as(values)
    values = values.masked_fill(values.isnan(), -torch.inf)
    best = values.new_full((count, values.shape[1]), -torch.inf).scatter_reduce_(0, spread, values, "amax")
    candidates = torch.where(values == best[groups], rows[:, None], none)
    winners = candidates.new_full(best.shape, none).scatter_reduce_(0, spread, candidates, "amin")
    lost = best == -torch.inf
    return best.masked_fill_(lost, 0), winners.masked_fill_(lost, -1)


def _check_cells(lists: Tensor, argmax: Tensor, pooled: Tensor, features: Tensor, method: int) -> None:
    if method not in (MAXIMUM, MEAN):
        raise ValueError(f"pool_method must be 0 for the maximum or 1 for the mean, got {method!r}")
    check_axes("lists", lists, "R, X, Y, Z, L")
    check_axes("features", features, "N, C")
    if 0 in lists.shape[1:]:
        raise ValueError(f"a box needs at least one cell, and a cell room for its count, got {tuple(lists.shape[1:])}")
    shape = (*lists.shape[:4], features.shape[1])
    expect_shape("the pooled features", pooled.shape, shape, "each cell's channels")
    expect_shape("argmax", argmax.shape, shape, "each cell's channels")
    check_integers(lists=lists, argmax=argmax)
    check_floats(features=features, pooled=pooled)


def pool_cells(
    boxes: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    lists: Tensor,
    out: Tensor,
    method: int,
    margin: float,
) -> None:
    """RoI-aware pooling: the maximum or the mean of the points in each cell of each box.

    Args:
        boxes: [R, 7].
        points: [N, 3].
        features: [N, C].
        argmax: [R, X, Y, Z, C]. For the maximum, it gets the first of the rows that have it, or -1.
        lists: [R, X, Y, Z, L], for each cell's count and then its first L - 1 rows. Only those are pooled.
        out: [R, X, Y, Z, C]. An empty cell stays.
        method: `MAXIMUM` or `MEAN`.
        margin: How far the boxes' sides move out.
    """
    _check_cells(lists, argmax, out, features, method)
    check_axes("boxes", boxes, f"{len(lists)}, 7")
    check_axes("points", points, f"{len(features)}, 3")
    grid = tuple(lists.shape[1:4])
    total = lists.shape[:4].numel()
    room = lists.shape[4] - 1
    if method == MAXIMUM:
        argmax.fill_(-1)
    for owners, rows in _members(boxes, points, margin) if room else ():
        cells = _cells(widest(boxes.detach()[owners]), widest(points.detach()[rows]), grid)
        cells, order = (owners * lists.shape[1:4].numel() + cells).sort(stable=True)
        filled, groups, counts = cells.unique_consecutive(return_inverse=True, return_counts=True)
        places = places_in_runs(counts, len(cells))
        kept = (places < room).nonzero()[:, 0]
        rows = rows[order[kept]]
        counts = counts.clamp(max=room)
        lists.view(total, room + 1)[filled, 0] = counts.to(lists.dtype)
        lists.view(total, room + 1)[cells[kept], places[kept] + 1] = rows.to(lists.dtype)
        values = widened(features.detach()[rows])
        if method == MAXIMUM:
            pooled, winners = _maxima(values, rows, groups[kept], len(filled))
            argmax.view(total, features.shape[1])[filled] = winners.to(argmax.dtype)
        else:
            pooled = group_sums(values, groups[kept], len(filled)) / counts[:, None]
        out.view(total, features.shape[1])[filled] = pooled.to(out.dtype)


def pool_cells_grad(lists: Tensor, argmax: Tensor, grad: Tensor, out: Tensor, method: int) -> None:
    """The gradient of `pool_cells`, added to `out` [N, C]: to each winner, or evenly to a cell's points."""
    _check_cells(lists, argmax, grad, out, method)
    lists = lists.flatten(0, 3)
    filled = lists[:, 0].nonzero()[:, 0]
    shares = widened(grad.detach().flatten(0, 3)[filled])
    outside = f"a pooled row must be below the {len(out)} points"
    if method == MAXIMUM:
        winners = argmax.flatten(0, 3)[filled].long()
        require((winners >= -1) & (winners < len(out)), outside, winners)
        add(out, shares.new_zeros(len(out) + 1, out.shape[1]).scatter_add_(0, winners + 1, shares)[1:])
        return
    counts = lists[filled, 0]
    require((counts > 0) & (counts < lists.shape[1]), f"a cell's count must be below {lists.shape[1]}", counts)
    groups = torch.repeat_interleave(counts.long())
    rows = lists[filled[groups], places_in_runs(counts, len(groups)) + 1].long()
    require((rows >= 0) & (rows < len(out)), outside, rows)
    add(out, group_sums((shares / counts[:, None])[groups], rows, len(out)))
