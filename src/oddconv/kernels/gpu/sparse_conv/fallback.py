"""Sparse convolution: for each tap, gather a row for every output and multiply.

features [rows, C], weight [taps, C / groups, M] and table [taps, out_rows] of input rows or -1 -> out [out_rows, M]. A
missing neighbour reads an appended row of zeros.
"""

import torch
from torch import Tensor

from oddconv.kernels.gpu.precision import dense_allows_tf32, sparse_allows_tf32
from oddconv.kernels.gpu.rulebook.rows import sources, with_zero_row
from oddconv.kernels.gpu.tensors import finished, stored_dtype, summed_dtype
from oddconv.ops.sparse_conv import SparseConvProblem
from oddconv.ops.table import Rulebook


def _product_dtype(p: SparseConvProblem, features: Tensor) -> torch.dtype:
    """The dtype to multiply in: the accumulation dtype, or float64 where that is the only way to avoid TF32.

    PyTorch's switch for TF32 is global, so it may be on while spconv's is off.
    """
    refuses_tf32 = p.dtype == "float32" and not p.is_channelwise and dense_allows_tf32() and not sparse_allows_tf32()
    return torch.float64 if refuses_tf32 and features.device.type in ("cuda", "cpu") else summed_dtype(p)


def _by_group(p: SparseConvProblem, rows: Tensor) -> Tensor:
    """[..., n, C] as [..., groups, n, C / groups]."""
    return torch.unflatten(rows, -1, (p.groups, -1)).transpose(-3, -2)


def _by_row(groups: Tensor) -> Tensor:
    return groups.transpose(-3, -2).flatten(-2)


def forward(
    p: SparseConvProblem, features: Tensor, weight: Tensor, table: Rulebook, **epilogue: Tensor | None
) -> Tensor:
    padded = with_zero_row(features, _product_dtype(p, features))
    if p.is_channelwise:
        sums = padded.new_zeros(p.out_shape)
        for factors, rows in zip(weight.to(sums.dtype), sources(table, p.rows), strict=True):
            sums.addcmul_(padded.index_select(0, rows), factors)
        return finished(sums, p.relu, p.eps, epilogue).to(stored_dtype(p))
    out = padded.new_zeros(p.groups, p.out_rows, p.out_channels // p.groups)
    for filters, rows in zip(_by_group(p, weight.to(out.dtype)), sources(table, p.rows), strict=True):
        out.baddbmm_(_by_group(p, padded.index_select(0, rows)), filters)
    return finished(_by_row(out), p.relu, p.eps, epilogue).to(stored_dtype(p)).contiguous()


def backward(
    p: SparseConvProblem, grad: Tensor, features: Tensor, weight: Tensor, table: Rulebook, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    padded = with_zero_row(features, _product_dtype(p, features))
    taps = sources(table, p.rows)
    grads = {}
    wide = grad.to(padded.dtype)
    grouped = _by_group(p, wide)
    if "features" in wrt:
        sums = padded.new_zeros(padded.shape)
        for filters, rows in zip(weight.to(sums.dtype), taps, strict=True):
            shares = wide * filters if p.is_channelwise else _by_row(grouped @ _by_group(p, filters).mT)
            sums.index_add_(0, rows, shares)
        grads["features"] = sums[:-1].to(stored_dtype(p))
    if "weight" in wrt and p.is_channelwise:
        grads["weight"] = torch.stack([(padded.index_select(0, rows) * wide).sum(0, keepdim=True) for rows in taps])
    elif "weight" in wrt:
        by_tap = [_by_group(p, padded.index_select(0, rows)).mT @ grouped for rows in taps]
        grads["weight"] = _by_row(torch.stack(by_tap))
    if "bias" in wrt:
        grads["bias"] = grad.sum(0, dtype=padded.dtype)
    return grads
