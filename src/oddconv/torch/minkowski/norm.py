"""Batch norm, in one process or across all of them, and instance norm."""

import torch
from torch import nn
from torch.distributed import ProcessGroup

from oddconv.torch.minkowski import elementwise
from oddconv.torch.minkowski.base import Same, check_tensor
from oddconv.torch.minkowski.layer import MinkowskiModuleBase
from oddconv.torch.minkowski.reductions import fractional, like_fractions_of, reduce_rows
from oddconv.torch.sparse_core.norm import DistributedBatchNorm


def _synchronise(module: nn.Module, process_group: ProcessGroup | None) -> None:
    """Turn each `BatchNorm1d` in a module into a `DistributedBatchNorm`, in place."""
    for norm in module.modules():
        if type(norm) is nn.BatchNorm1d:
            norm.__class__ = DistributedBatchNorm
            vars(norm)["process_group"] = process_group


class MinkowskiBatchNorm(nn.Module):
    """`torch.nn.BatchNorm1d` over a tensor's features [n, C]. It takes that module's arguments, and holds it as `bn`.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiBatchNorm(4)(x).F.shape
    torch.Size([3, 4])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Same) -> Same:
        check_tensor(self, input)
        return input._with(elementwise.apply(self.bn, input._features))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """A `MinkowskiBatchNorm` whose training statistics cover the rows of every process, on CPUs or GPUs."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        _synchronise(self.bn, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: ProcessGroup | None = None) -> nn.Module:
        """Synchronise every `MinkowskiBatchNorm` of a model, in place, and return the model."""
        for norm in module.modules():
            if isinstance(norm, MinkowskiBatchNorm):
                _synchronise(norm.bn, process_group)
            if type(norm) is MinkowskiBatchNorm:
                norm.__class__ = cls
        return module


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalises features [n, C] by sample and channel, with the biased variance. `weight` and `bias` are [1, C].

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiInstanceNorm(4)(x).F[0].tolist()
    [0.0, 0.0, 0.0, 0.0]
    """

    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Same) -> Same:
        check_tensor(self, input)
        features = input._features
        origin, samples = input._samples()
        if features.shape[1] != self.num_features:
            raise ValueError(f"features of shape {tuple(features.shape)} must have num_features={self.num_features}")
        values = fractional(features)
        count = input._manager._store.size(origin)
        centred = values - reduce_rows(values, samples, count, "average").index_select(0, samples)
        eps = values.new_full(self.bias.shape, self.eps)  # the ONNX exporter takes so small a scalar for zero
        factors = self.weight * torch.rsqrt(reduce_rows(centred.square(), samples, count, "average") + eps)
        out = torch.addcmul(self.bias, centred, factors.index_select(0, samples))
        return input._like(like_fractions_of(features, out))

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    """`MinkowskiInstanceNorm` with an `eps` of 1e-6 in the place of 1e-8."""

    eps = 1e-6
