"""The k nearest points in plain PyTorch, a block of queries at a time.

points [n, 3], queries [m, 3], counts and query_counts [samples] -> rows [m, k] and squared distances [m, k].
"""

import torch
from torch import Tensor

from oddconv.kernels.gpu.clouds.fallback import distances_in_blocks
from oddconv.ops.points import SearchProblem


def forward(
    p: SearchProblem, points: Tensor, queries: Tensor, counts: Tensor | None = None, query_counts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    rows = points.new_full(p.out_shape, -1, dtype=torch.int64)
    squares = points.new_full(p.out_shape, torch.inf)
    k = min(p.k, p.rows)
    row = torch.arange(p.rows, dtype=torch.int32, device=points.device)
    for block, distances in distances_in_blocks(p, points, queries, counts, query_counts):
        # `topk` takes any of equal values, so it gives only the last distance. Rows then settle who is taken.
        last = distances.topk(k, largest=False).values[:, -1:]
        keys = torch.where(distances < last, row - p.rows, torch.where(distances == last, row, p.rows))
        taken = keys.topk(k, largest=False).indices
        found, order = distances.gather(1, taken).sort(stable=True)
        rows[block, :k] = torch.where(found < torch.inf, taken.gather(1, order), -1)
        squares[block, :k] = found
    return rows, squares
