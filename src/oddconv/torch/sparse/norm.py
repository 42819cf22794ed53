"""Batch norm over the rows of a sparse tensor, in one process or across all of them."""

from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from oddconv.torch.sparse.core import SparseConvTensor
from oddconv.torch.sparse_core.norm import DistributedBatchNorm


class OnFeatures(nn.Module):
    """Lets a module of tensors take a sparse tensor too."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(self._of_features(input.features))
        return self._of_features(input)

    def _of_features(self, features: Tensor) -> Tensor:
        out: Tensor = super().forward(features)
        return out


class SparseBatchNorm(OnFeatures, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` over a sparse tensor's features [n, C], or over a plain tensor.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> sparse.SparseBatchNorm(4)(x).features.shape
    torch.Size([3, 4])
    """


class SparseSyncBatchNorm(SparseBatchNorm, DistributedBatchNorm):
    """Batch norm whose training statistics cover the rows of every process, on CPUs or GPUs.

    Every process must call it, with or without rows. Outside `torch.distributed` it is `SparseBatchNorm`.
    """

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: ProcessGroup | None = None) -> nn.Module:
        """Turn every `BatchNorm1d` of a model into this class, in place, and return the model."""
        for norm in module.modules():
            if type(norm) in (nn.BatchNorm1d, SparseBatchNorm):
                norm.__class__ = cls
                vars(norm)["process_group"] = process_group
        return module
