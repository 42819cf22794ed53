"""OpenPCDet's `bev_pool_ext`, which sums BEVFusion's image features into the cells of a grid.

Features [n, C] come in runs, each with a start and a length. A run's cell is that of its first row in `cells` [n, 4],
as (h, w, d, b).
"""

import torch
from torch import Tensor

from oddconv.base.checks import expect_shape
from oddconv.compat.buffers import check_axes, check_floats, check_integers, check_sizes, places_in_runs, require
from oddconv.torch.widths import group_sums, widened

__all__ = ["bev_pool_backward", "bev_pool_forward"]


def _runs(
    cells: Tensor, lengths: Tensor, starts: Tensor, grid: tuple[int, int, int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Each run's place in the flattened `grid` (B, D, H, W); and the rows that are in a run, with the run of each."""
    check_axes("cells", cells, "n, 4")
    check_axes("starts", starts, "runs")
    expect_shape("lengths", lengths.shape, starts.shape, "one for each start")
    check_integers(cells=cells, lengths=lengths, starts=starts)
    starts = starts.long()
    fits = (starts >= 0) & (starts < len(cells)) & (lengths >= 0) & (starts + lengths <= len(cells))
    require(fits, f"a run must start and end within the {len(cells)} rows", starts + lengths)
    own = cells[starts][:, [3, 2, 0, 1]].long()
    require((own >= 0) & (own < own.new_tensor(grid)), f"a cell must lie in the grid (B, D, H, W) = {grid}", own)
    b, d, h, w = own.unbind(1)
    runs = torch.repeat_interleave(lengths.long())
    return ((b * grid[1] + d) * grid[2] + h) * grid[3] + w, starts[runs] + places_in_runs(lengths, len(runs)), runs


def bev_pool_forward(
    features: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, b: int, d: int, h: int, w: int
) -> Tensor:
    """Each run's sum in its cell, and zeros elsewhere: [b, d, h, w, C]."""
    grid = int(b), int(d), int(h), int(w)  # BEVFusion passes tensors
    places, rows, runs = _runs(cells, lengths, starts, grid)
    check_axes("features", features, f"{len(cells)}, C")
    check_floats(features=features)
    out = features.new_zeros(*grid, features.shape[1])
    out.flatten(0, 3)[places] = group_sums(widened(features.detach()[rows]), runs, len(places)).to(out.dtype)
    return out


def bev_pool_backward(
    grad: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, b: int, d: int, h: int, w: int
) -> Tensor:
    """Each row's gradient [n, C], which is that of its run's cell."""
    grid = int(b), int(d), int(h), int(w)
    places, rows, runs = _runs(cells, lengths, starts, grid)
    check_sizes(grad=(grad, (*grid, grad.shape[-1])))
    out = grad.new_zeros(len(cells), grad.shape[-1])
    out[rows] = grad.detach().flatten(0, 3)[places[runs]]
    return out
