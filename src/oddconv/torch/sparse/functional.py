"""Sums of sparse tensors on different sites, and convolutions on pairs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oddconv.torch.engine import private
from oddconv.torch.sparse import ops
from oddconv.torch.sparse.core import SparseConvTensor
from oddconv.torch.sparse_core import export
from oddconv.torch.widths import widened


def _on_pairs(inverse: bool, subm: bool) -> Callable[..., Tensor]:
    """`ops.indice_conv` without those two arguments. spconv's take the rest by position."""

    def convolve(features: Tensor, filters: Tensor, pairs: Tensor, counts: Tensor, rows: int, *rest: Any) -> Tensor:
        return ops.indice_conv(features, filters, pairs, counts, rows, inverse, subm, *rest)

    return convolve


indice_conv = _on_pairs(inverse=False, subm=False)
indice_subm_conv = _on_pairs(inverse=False, subm=True)
indice_inverse_conv = _on_pairs(inverse=True, subm=False)
indice_maxpool = ops.indice_maxpool


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """Add sparse tensors of one grid and width, on the union of their sites in sorted order. Every key is kept.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> sparse.functional.sparse_add(x, x.select_by_index(torch.tensor([2]))).features[:, 0].tolist()
    [1.0, 1.0, 2.0]
    """
    if not tens or not all(isinstance(x, SparseConvTensor) for x in tens):
        raise TypeError(f"sparse_add takes one or more SparseConvTensor, got {[type(x).__name__ for x in tens]}")
    sites = [x._checked_sites() for x in tens]
    shapes = [(s.batch, *s.size, x.features.shape[1]) for s, x in zip(sites, tens, strict=True)]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"the tensors must agree in batch size, spatial shape and channels, got {shapes}")
    merge = export.coalesce if export.active() else _coalesce
    coords, features = merge(torch.cat([s.sites.array for s in sites]), torch.cat([x.features for x in tens]))
    keys = {key: record for x in reversed(tens) for key, record in x.indice_dict.items()}
    return SparseConvTensor(features, coords, sites[0].size, sites[0].batch, indice_dict=keys)


sparse_add_hash_based = sparse_add


def _coalesce(coords: Tensor, features: Tensor) -> list[Tensor]:
    """The distinct sites in sorted order, and the sum of the rows at each."""
    # Number the cells of the grid that the sites span: they may lie past the declared one.
    spans = torch.cat([coords, coords.new_zeros(1, coords.shape[1])]).amax(0).long() + 1
    cells = coords[:, 0].long()
    for axis in range(1, coords.shape[1]):
        cells = cells * spans[axis] + coords[:, axis]
    distinct, site = torch.unique(cells, return_inverse=True)
    if torch.compiler.is_compiling():
        private.expect(distinct.shape[0] >= 2)  # BatchNorm1d asks
    sites = coords.new_empty(distinct.shape[0], coords.shape[1]).index_put((site,), coords)
    terms = widened(features)
    sums = terms.new_zeros(distinct.shape[0], features.shape[1]).index_add(0, site, terms)
    return [sites, sums.to(features.dtype)]
