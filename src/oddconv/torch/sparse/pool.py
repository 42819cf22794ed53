"""Sparse pooling. Only stored sites take part, so a maximum can be negative."""

from collections.abc import Hashable

import torch
from torch import Tensor

from oddconv.base.checks import Ints
from oddconv.torch.sparse.core import SparseConvTensor, SparseModule
from oddconv.torch.sparse.geometry import LayerSettings, settings_of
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
    """The base of the pooling layers. A `stride` of None is the kernel size."""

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
        return pool(settings_of(self), input, self.mode)


class SparseMaxPool(_Pool):
    """Sparse max pooling over `ndim` axes: features [n, C] to [m, C].

    The window's arguments are those of `SparseMaxPool3d`, but the stride is 1 by default. With `subm`, the output is on
    the input's sites.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> sparse.pool.SparseMaxPool(3, kernel_size=2, stride=2)(x).features.shape
    torch.Size([2, 4])
    """

    mode = "max"


class SparseAvgPool(_Pool):
    """Sparse average pooling over `ndim` axes: features [n, C] to [m, C].

    The window's arguments are those of `SparseAvgPool3d`, but the stride is 1 by default. With `subm`, the output is on
    the input's sites.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> sparse.pool.SparseAvgPool(3, kernel_size=2, stride=2)(x).features.shape
    torch.Size([2, 4])
    """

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
    """Sparse max pooling in 1D: features [n, C] to [m, C], at the sites that a `SparseConv1d` would give.

    Indices are [n, 2]: the batch, then the position. Only stored sites take part, so a maximum can be negative.

    Args:
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows; by default the kernel size.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        indice_key: A name by which a `SparseInverseConv1d` returns to this layer's input sites.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0], [0, 1], [0, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4], batch_size=1)
    >>> out = sparse.SparseMaxPool1d(2)(x)
    >>> out.indices.tolist(), out.features[:, 0].tolist()
    ([[0, 0], [0, 1]], [1.0, 1.0])
    """

    ndim = 1


class SparseMaxPool2d(_FixedRank, SparseMaxPool):
    """Sparse max pooling in 2D: features [n, C] to [m, C], at the sites that a `SparseConv2d` would give.

    Indices are [n, 3]: the batch, then the position. Only stored sites take part, so a maximum can be negative.

    Args:
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows; by default the kernel size.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        indice_key: A name by which a `SparseInverseConv2d` returns to this layer's input sites.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4], batch_size=1)
    >>> out = sparse.SparseMaxPool2d(2)(x)
    >>> out.indices.tolist(), out.features[:, 0].tolist()
    ([[0, 0, 0], [0, 1, 1]], [1.0, 1.0])
    """

    ndim = 2


class SparseMaxPool3d(_FixedRank, SparseMaxPool):
    """Sparse max pooling in 3D: features [n, C] to [m, C], at the sites that a `SparseConv3d` would give.

    Only stored sites take part, so a maximum can be negative.

    Args:
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows; by default the kernel size.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        indice_key: A name by which a `SparseInverseConv3d` returns to this layer's input sites.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> sparse.SparseMaxPool3d(2)(x).indices.tolist()
    [[0, 0, 0, 0], [0, 1, 1, 1]]
    """

    ndim = 3


class SparseMaxPool4d(_FixedRank, SparseMaxPool):
    """Sparse max pooling in 4D: features [n, C] to [m, C], at the sites that a `SparseConv4d` would give.

    Indices are [n, 5]: the batch, then the position. Only stored sites take part, so a maximum can be negative.

    Args:
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows; by default the kernel size.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        indice_key: A name by which a `SparseInverseConv4d` returns to this layer's input sites.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 2, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4, 4], batch_size=1)
    >>> out = sparse.SparseMaxPool4d(2)(x)
    >>> out.indices.tolist(), out.features[:, 0].tolist()
    ([[0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], [1.0, 1.0])
    """

    ndim = 4


class SparseAvgPool1d(_FixedRank, SparseAvgPool):
    """Sparse average pooling in 1D: features [n, C] to [m, C], at the sites that a `SparseConv1d` would give.

    Indices are [n, 2]: the batch, then the position. The mean is over each window's stored sites.

    Args:
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows; by default the kernel size.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        indice_key: A name by which a `SparseInverseConv1d` returns to this layer's input sites.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0], [0, 1], [0, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4], batch_size=1)
    >>> out = sparse.SparseAvgPool1d(2)(x)
    >>> out.indices.tolist(), out.features[:, 0].tolist()
    ([[0, 0], [0, 1]], [1.0, 1.0])
    """

    ndim = 1


class SparseAvgPool2d(_FixedRank, SparseAvgPool):
    """Sparse average pooling in 2D: features [n, C] to [m, C], at the sites that a `SparseConv2d` would give.

    Indices are [n, 3]: the batch, then the position. The mean is over each window's stored sites.

    Args:
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows; by default the kernel size.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        indice_key: A name by which a `SparseInverseConv2d` returns to this layer's input sites.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4], batch_size=1)
    >>> out = sparse.SparseAvgPool2d(2)(x)
    >>> out.indices.tolist(), out.features[:, 0].tolist()
    ([[0, 0, 0], [0, 1, 1]], [1.0, 1.0])
    """

    ndim = 2


class SparseAvgPool3d(_FixedRank, SparseAvgPool):
    """Sparse average pooling in 3D: features [n, C] to [m, C], at the sites that a `SparseConv3d` would give.

    Indices are [n, 4]: the batch, then the position. The mean is over each window's stored sites.

    Args:
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows; by default the kernel size.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        indice_key: A name by which a `SparseInverseConv3d` returns to this layer's input sites.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> out = sparse.SparseAvgPool3d(2)(x)
    >>> out.indices.tolist(), out.features[:, 0].tolist()
    ([[0, 0, 0, 0], [0, 1, 1, 1]], [1.0, 1.0])
    """

    ndim = 3


class SparseAvgPool4d(_FixedRank, SparseAvgPool):
    """Sparse average pooling in 4D: features [n, C] to [m, C], at the sites that a `SparseConv4d` would give.

    Indices are [n, 5]: the batch, then the position. The mean is over each window's stored sites.

    Args:
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows; by default the kernel size.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        indice_key: A name by which a `SparseInverseConv4d` returns to this layer's input sites.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 2, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4, 4], batch_size=1)
    >>> out = sparse.SparseAvgPool4d(2)(x)
    >>> out.indices.tolist(), out.features[:, 0].tolist()
    ([[0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], [1.0, 1.0])
    """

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
    """The maximum over each sample's sites, as a plain tensor [batch_size, C]. A sample with no sites gives zeros.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> sparse.SparseGlobalMaxPool()(x).tolist()
    [[1.0, 1.0, 1.0, 1.0]]
    """

    is_mean = False


class SparseGlobalAvgPool(_FixedGlobalPool):
    """The mean over each sample's sites, as a plain tensor [batch_size, C]. A sample with no sites gives zeros.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> sparse.SparseGlobalAvgPool()(x).tolist()
    [[1.0, 1.0, 1.0, 1.0]]
    """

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
