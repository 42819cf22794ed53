"""Modules that change a tensor's sites and nothing else."""

import torch

from oddconv.torch.sparse.core import SparseConvTensor, SparseModule


class RemoveDuplicate(SparseModule):
    """Keeps the first row at each site, in sorted order and with no keys."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        distinct, site = torch.unique(x.indices, dim=0, return_inverse=True)
        rows = torch.arange(len(site), device=site.device)
        return x.select_by_index(rows.new_full((len(distinct),), len(rows)).scatter_reduce_(0, site, rows, "amin"))
