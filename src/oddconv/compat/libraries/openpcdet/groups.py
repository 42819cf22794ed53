"""OpenPCDet's `ingroup_inds_cuda`, with which DSVT numbers the voxels of each window."""

import torch
from torch import Tensor

from oddconv.compat.buffers import check_axes, check_integers, ranks_in_runs, store

__all__ = ["forward"]


def forward(groups: Tensor, out: Tensor) -> None:
    """Number the members of each of `groups` [n] from 0, by rising row. In the original a race decides the order."""
    check_axes("groups", groups, "N")
    check_integers(groups=groups)
    ordered, order = groups.sort(stable=True)
    store(out, torch.empty_like(order).scatter_(0, order, ranks_in_runs(ordered)))
