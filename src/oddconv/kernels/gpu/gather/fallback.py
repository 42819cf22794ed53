"""Gathering rows in plain PyTorch. With weights it goes through the k columns one by one.

features [n, C], rows [m, k], weights [m, k] -> out [m, k, C], or [m, C] with weights.
"""

import torch
from torch import Tensor

from oddconv.kernels.gpu.assertions import require
from oddconv.kernels.gpu.clouds.fallback import check_size
from oddconv.kernels.gpu.rulebook.rows import with_zero_row
from oddconv.kernels.gpu.tensors import stored_dtype, summed_dtype
from oddconv.ops.points import GatherProblem
from oddconv.ops.points.gather import BAD_ROWS


def checked_rows(p: GatherProblem, rows: Tensor) -> Tensor:
    """The rows, contiguous. One that is outside the features is an error, and is never in this copy."""
    check_size("features", p.rows)
    possible = rows.clamp(-1, p.rows - 1).contiguous()
    require((possible == rows).all(), BAD_ROWS.format(p.rows, "another"))
    return possible


def forward(p: GatherProblem, features: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    rows = checked_rows(p, rows)
    padded = with_zero_row(features, features.dtype)  # which is row -1
    if weights is None:
        return padded[rows].contiguous()
    sums = features.new_zeros(p.out_shape, dtype=summed_dtype(p))
    for row, weight in zip(rows.T, torch.where(rows < 0, 0, weights).to(sums.dtype).T, strict=True):
        sums += padded[row] * weight[:, None]
    return sums.to(stored_dtype(p))


def backward(
    p: GatherProblem,
    grad: Tensor,
    features: Tensor,
    rows: Tensor,
    weights: Tensor | None = None,
    *,
    wrt: frozenset[str],
) -> dict[str, Tensor]:
    rows = checked_rows(p, rows)
    grad = grad.to(summed_dtype(p))
    grads = {}
    if "features" in wrt:
        # On CUDA `index_put_` sorts the rows, where `index_add_` would use atomics.
        sums = grad.new_zeros(p.rows + 1, p.channels)
        if weights is None:
            sums.index_put_((rows,), grad, accumulate=True)
        else:
            for row, weight in zip(rows.T, weights.T, strict=True):
                sums.index_put_((row,), grad * weight[:, None], accumulate=True)
        grads["features"] = sums[:-1].to(stored_dtype(p))
    if "weights" in wrt:
        padded = with_zero_row(features, grad.dtype)
        products = grad.new_empty(rows.shape)
        for column, row in enumerate(rows.T):
            products[:, column] = (padded[row] * grad).sum(1)
        grads["weights"] = products.masked_fill_(rows < 0, 0)
    return grads
