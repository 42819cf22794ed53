"""Farthest-point sampling in plain PyTorch. Each step picks a point of every sample.

points [n, 3], counts [samples] -> rows [sum of picks]. A point's *gap* is its squared distance to the nearest pick.
"""

import torch
from torch import Tensor

from oddconv.kernels.gpu.clouds.fallback import samples_of, squared_distances
from oddconv.kernels.gpu.tensors import summed_dtype
from oddconv.ops.points import FarthestProblem

_MOST_BINS = 1024  # for a sample


def forward(p: FarthestProblem, points: Tensor, counts: Tensor | None = None) -> Tensor:
    sample = samples_of("counts", counts, "points", points).clamp_(max=p.samples - 1)
    if p.rows == 0 or p.out_shape == (0,):
        return sample.new_full(p.out_shape, -1)
    points = points.to(summed_dtype(p))
    row = torch.arange(p.rows, dtype=torch.int32, device=points.device)
    width = min(p.rows // p.samples + 1, _MOST_BINS)
    bins = sample * width + row % width

    def greatest(values: Tensor, least: int) -> Tensor:
        """[samples], by way of several bins for each, since updates of one address wait for each other."""
        binned = values.new_full((p.samples * width,), least).scatter_reduce_(0, bins, values, "amax")
        return binned.view(p.samples, width).amax(1)

    gaps = points.new_zeros(p.rows).masked_fill_(points.isfinite().all(1), torch.inf)
    picked = sample.new_empty(p.samples, max(p.picks))
    for step in range(max(p.picks)):
        widest = (gaps == greatest(gaps, 0)[sample]) & (gaps > 0)
        pick = -greatest(torch.where(widest, -row, -p.rows), -p.rows)
        picked[:, step] = torch.where(pick < p.rows, pick, -1)
        # A sample with no pick has only gaps of 0, which no centre narrows.
        distances = squared_distances(points, points[picked[:, step]][sample])
        gaps = torch.where(distances < gaps, distances, gaps)
    if len(p.picks) == 1:
        return picked.flatten()
    return torch.cat([rows[:picks] for rows, picks in zip(picked, p.picks, strict=True)])
