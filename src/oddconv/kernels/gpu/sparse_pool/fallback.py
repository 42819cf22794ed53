"""Sparse pooling: for each tap, gather a row for every output.

features [rows, C] and table [taps, out_rows] of input rows or -1 -> out [out_rows, C].
"""

import torch
from torch import Tensor

from oddconv.kernels.gpu.rulebook.rows import sources, with_zero_row
from oddconv.kernels.gpu.tensors import stored_dtype, summed_dtype
from oddconv.ops.sparse_pool import SparsePoolProblem
from oddconv.ops.table import Rulebook


def _winners(p: SparsePoolProblem, padded: Tensor, table: Tensor) -> Tensor:
    """[m, C]: the row of each maximum. A tie goes to the first tap, and a NaN beats any number."""
    best = padded.new_zeros(p.out_shape)
    winner = table.new_full(p.out_shape, p.rows)
    for rows in table:
        values = padded.index_select(0, rows)
        better = (winner == p.rows) | (values > best) | (values.isnan() & ~best.isnan())
        better &= rows[:, None] < p.rows
        best = torch.where(better, values, best)
        winner = torch.where(better, rows[:, None], winner)
    return winner.long()


def _divisors(p: SparsePoolProblem, table: Tensor) -> Tensor | int:
    return (table < p.rows).sum(0).clamp_(min=1)[:, None] if p.mode == "average" else 1


def forward(p: SparsePoolProblem, features: Tensor, table: Rulebook) -> Tensor:
    padded = with_zero_row(features, summed_dtype(p))
    taps = sources(table, p.rows)
    if p.mode == "max":
        return padded.gather(0, _winners(p, padded, taps)).to(stored_dtype(p))
    sums = padded.new_zeros(p.out_shape)
    for rows in taps:
        sums += padded.index_select(0, rows)
    return (sums / _divisors(p, taps)).to(stored_dtype(p))


def backward(
    p: SparsePoolProblem, grad: Tensor, features: Tensor, table: Rulebook, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    padded = with_zero_row(features, summed_dtype(p))
    taps = sources(table, p.rows)
    grad = grad.to(padded.dtype)
    sums = padded.new_zeros(padded.shape)
    if p.mode == "max":
        sums.scatter_add_(0, _winners(p, padded, taps), grad)
    else:
        shares = grad / _divisors(p, taps)
        for rows in taps:
            sums.index_add_(0, rows, shares)
    return dict.fromkeys(wrt, sums[:-1].to(stored_dtype(p)))
