"""The first k points within a radius in plain PyTorch, a block of queries at a time.

points [n, 3], queries [m, 3], counts and query_counts [samples] -> rows [m, k].
"""

import torch
from torch import Tensor

from oddconv.kernels.gpu.clouds.fallback import distances_in_blocks
from oddconv.ops.points import SearchProblem


def forward(
    p: SearchProblem, points: Tensor, queries: Tensor, counts: Tensor | None = None, query_counts: Tensor | None = None
) -> Tensor:
    rows = points.new_full(p.out_shape, -1, dtype=torch.int64)
    k = min(p.k, p.rows)
    low, high = p.limits.tolist()
    row = torch.arange(p.rows, dtype=torch.int32, device=points.device)
    for block, distances in distances_in_blocks(p, points, queries, counts, query_counts):
        inside = (distances < high) & ((distances >= low) | (distances == 0))
        found = torch.where(inside, row, p.rows).topk(k, largest=False).values
        rows[block, :k] = torch.where(found < p.rows, found, -1)
    return rows
