"""PAConv's `assign_score_withk`, as two weighted gathers: one of the neighbours, and one of their centres."""

import torch
from torch import Tensor

from oddconv.base.checks import expect_shape
from oddconv.compat.footprints import fill
from oddconv.torch import points
from oddconv.torch.widths import in_one_dtype

__all__ = ["assign_score_withk_backward", "assign_score_withk_forward"]


def _check(features: Tensor, centres: Tensor, scores: Tensor, neighbours: Tensor, aggregate: int) -> None:
    if aggregate != 0:
        raise ValueError("aggregate must be 'sum'. mmcv's kernel computes that for 'avg' and 'max' too")
    if features.dim() != 4 or neighbours.dim() != 3 or len(features) != len(neighbours):
        raise ValueError(
            "point_features must be (B, N, M, out_dim) and knn_idx (B, npoint, K), "
            f"got {tuple(features.shape)} and {tuple(neighbours.shape)}"
        )
    expect_shape("center_features", centres.shape, tuple(features.shape), "that of point_features")
    expect_shape("scores", scores.shape, (*neighbours.shape, features.shape[2]), "(B, npoint, K, M)")
    if not features.is_floating_point():
        raise TypeError(f"point_features must be floats, got {features.dtype}; convert them with .float()")
    if neighbours.is_floating_point():
        raise TypeError(f"knn_idx must be integers, got {neighbours.dtype}; convert it with .long()")


def _assigned(features: Tensor, centres: Tensor, scores: Tensor, neighbours: Tensor) -> Tensor:
    """[B, O, Q, K]: the sum over m of `scores` [B, Q, K, M] times a neighbour's features less its centre's.

    `features` and `centres` are [B, N, M, O]. A centre is the first of its `neighbours` [B, Q, K]. A neighbour that
    is out of range gives zeros.
    """
    batch, count, banks, channels = features.shape
    present = (neighbours >= 0) & (neighbours < count)
    if (present & ~present[..., :1]).any():
        raise ValueError(f"each row of knn_idx must start with its centre, which is one of the {count} points")
    starts = torch.arange(batch, device=neighbours.device)[:, None, None] * count
    bank = torch.arange(banks, device=neighbours.device)

    def weighted(source: Tensor, index: Tensor) -> Tensor:
        rows = torch.where(present[..., None], (starts + index)[..., None] * banks + bank, -1)
        return points.gather(source.flatten(0, 2), rows.flatten(0, 2), scores.flatten(0, 2))

    difference = weighted(features, neighbours) - weighted(centres, neighbours[..., :1])
    return difference.view(*neighbours.shape, channels).permute(0, 3, 1, 2)


def assign_score_withk_forward(
    features: Tensor, centres: Tensor, scores: Tensor, neighbours: Tensor, out: Tensor, aggregate: int, **sizes: int
) -> None:
    _check(features, centres, scores, neighbours, aggregate)
    features, centres, scores = in_one_dtype(point_features=features, center_features=centres, scores=scores)
    fill(out, _assigned(features, centres, scores, neighbours))


def assign_score_withk_backward(
    grad: Tensor,
    features: Tensor,
    centres: Tensor,
    scores: Tensor,
    neighbours: Tensor,
    features_grad: Tensor,
    centres_grad: Tensor,
    scores_grad: Tensor,
    aggregate: int,
    **sizes: int,
) -> None:
    _check(features, centres, scores, neighbours, aggregate)
    leaves = in_one_dtype(point_features=features, center_features=centres, scores=scores)
    features, centres, scores = (x.requires_grad_() for x in leaves)
    with torch.enable_grad():
        out = _assigned(features, centres, scores, neighbours)
    grads = torch.autograd.grad(out, (features, centres, scores), grad.to(out.dtype))
    for target, found in zip((features_grad, centres_grad, scores_grad), grads, strict=True):
        fill(target, found)
