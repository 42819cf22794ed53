"""Sparse convolution: for each tap, gather a row for every output and multiply."""

import torch
from torch import Tensor

from oddconv.kernels.gpu.common.epilogue import finish
from oddconv.kernels.gpu.precision import dense_allows_tf32, sparse_allows_tf32
from oddconv.kernels.gpu.rulebook.rows import sources, with_zero_row
from oddconv.kernels.gpu.tensors import Norm, stored_dtype, summed_dtype
from oddconv.ops.sparse_conv import SparseConvProblem


def _product_dtype(p: SparseConvProblem, features: Tensor) -> torch.dtype:
    """PyTorch's switch for TF32 is global, so where it is on and spconv's is off, only float64 keeps the precision."""
    refuses_tf32 = p.dtype == "float32" and dense_allows_tf32() and not sparse_allows_tf32()
    return torch.float64 if refuses_tf32 and features.device.type in ("cuda", "cpu") else summed_dtype(p)


def _by_group(p: SparseConvProblem, rows: Tensor) -> Tensor:
    """[..., n, C] as [..., groups, n, C / groups]."""
    return torch.unflatten(rows, -1, (p.groups, -1)).transpose(-3, -2)


def _by_row(groups: Tensor) -> Tensor:
    return groups.transpose(-3, -2).flatten(-2)


def forward(
    p: SparseConvProblem,
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: Norm | None = None,
) -> Tensor:
    padded = with_zero_row(features, _product_dtype(p, features))
    out = padded.new_zeros(p.groups, p.out_rows, p.out_channels // p.groups)
    for filters, rows in zip(_by_group(p, weight.to(out.dtype)), sources(table, p.rows), strict=True):
        out.baddbmm_(_by_group(p, padded.index_select(0, rows)), filters)
    return finish(_by_row(out), bias, residual, p.relu, norm).to(stored_dtype(p)).contiguous()


def backward(
    p: SparseConvProblem, grad: Tensor, features: Tensor, weight: Tensor, table: Tensor, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    padded, table, grads = with_zero_row(features, _product_dtype(p, features)), sources(table, p.rows), {}
    grouped = _by_group(p, grad.to(padded.dtype))
    if "features" in wrt:
        sums = padded.new_zeros(padded.shape)
        for filters, rows in zip(_by_group(p, weight.to(sums.dtype)), table, strict=True):
            sums.index_add_(0, rows, _by_row(grouped @ filters.mT))
        grads["features"] = sums[:-1].to(stored_dtype(p))
    if "weight" in wrt:
        taps = [_by_group(p, padded.index_select(0, rows)).mT @ grouped for rows in table]
        grads["weight"] = _by_row(torch.stack(taps))
    if "bias" in wrt:
        grads["bias"] = grad.sum(0, dtype=padded.dtype)
    return grads
