"""Sparse pooling. Only stored sites take part, so a maximum can be negative."""

from collections.abc import Hashable

import torch
from torch import Tensor

from oddconv.base.checks import Ints
from oddconv.torch.sparse.core import SparseConvTensor, SparseModule
from oddconv.torch.sparse.geometry import LayerSettings, layer_of
from oddconv.torch.sparse.layer import Step, WindowLayer, check_input
from oddconv.torch.sparse.options import ConvAlgo
from oddconv.torch.sparse_core import custom_ops, every_row, export
from oddconv.torch.widths import group_sums


def pool(layer: LayerSettings, x: SparseConvTensor, mode: str) -> SparseConvTensor:
    """Run a pooling layer, ours or another library's."""
    check_input(layer, x)
    step = Step(layer, x)
    table, duplicates = step.table()
    if export.active():
        out = export.sparse_pool(x.features, table.array, mode, step.out_rows())
    else:
        operands = {"features": x.features, "table": table}
        out = every_row.call(custom_ops.sparse_pool, operands, {"mode": mode}, duplicates)
    return x._on(step.sites, out, step.records)


class _Pool(WindowLayer):
    """A `stride` of None is the kernel size."""

    mode: str

    def __init__(
        self,
        ndim: int,
        kernel_size: Ints = 3,
        stride: Ints | None = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        indice_key: Hashable = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(ndim, kernel_size, stride, padding, dilation, subm, indice_key, algo, record_voxel_count, name)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        return pool(layer_of(self), input, self.mode)


class SparseMaxPool(_Pool):
    mode = "max"


class SparseAvgPool(_Pool):
    mode = "average"


class _FixedRank(_Pool):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(self.ndim, *window, indice_key, False, algo, record_voxel_count, name)


class SparseMaxPool1d(_FixedRank, SparseMaxPool):
    ndim = 1


class SparseMaxPool2d(_FixedRank, SparseMaxPool):
    ndim = 2


class SparseMaxPool3d(_FixedRank, SparseMaxPool):
    ndim = 3


class SparseMaxPool4d(_FixedRank, SparseMaxPool):
    ndim = 4


class SparseAvgPool1d(_FixedRank, SparseAvgPool):
    ndim = 1


class SparseAvgPool2d(_FixedRank, SparseAvgPool):
    ndim = 2


class SparseAvgPool3d(_FixedRank, SparseAvgPool):
    ndim = 3


class SparseAvgPool4d(_FixedRank, SparseAvgPool):
    ndim = 4


ALL_POOL_LAYERS = {SparseMaxPool, SparseAvgPool, *_FixedRank.__subclasses__()}


class SparseGlobalMaxOrAvgPool(SparseModule):
    """[batch_size, C]: the mean or the maximum over each sample's sites, or zero if it has none."""

    is_mean: bool

    def __init__(self, is_mean: bool, name: str | None = None) -> None:
        super().__init__(name)
        self.is_mean = is_mean

    def forward(self, input: SparseConvTensor) -> Tensor:
        zeros, counts, samples = _by_sample(input)
        features = input.features.to(zeros.dtype)
        if self.is_mean:
            out = group_sums(features, samples, zeros.shape[0]) / counts.clamp(min=1)
        else:
            rows = samples[:, None].expand_as(features)
            out = torch.where(counts > 0, (zeros - torch.inf).scatter_reduce(0, rows, features, "amax"), 0)
        return out.to(input.features.dtype)


class _FixedGlobalPool(SparseGlobalMaxOrAvgPool):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(self.is_mean, name)


class SparseGlobalMaxPool(_FixedGlobalPool):
    is_mean = False


class SparseGlobalAvgPool(_FixedGlobalPool):
    is_mean = True


def _by_sample(x: SparseConvTensor) -> tuple[Tensor, Tensor, Tensor]:
    """Zeros [batch, C] to sum into, the number of sites [batch, 1], and each site's sample [n]."""
    sites = x._checked_sites()
    sample = sites.sites.array[:, :1].long()
    zeros = x.features.new_zeros(
        sites.batch, x.features.shape[1], dtype=torch.promote_types(x.features.dtype, torch.float32)
    )
    counts = sample.new_zeros(sites.batch, 1).scatter_add(0, sample, torch.ones_like(sample))
    return zeros, counts, sample[:, 0]
