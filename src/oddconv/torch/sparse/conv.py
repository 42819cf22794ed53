"""Sparse convolutions, with the arguments and the checkpoints of spconv 2.3."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from oddconv.base.checks import Ints, per_axis
from oddconv.torch.engine import private
from oddconv.torch.layers import check_groups, initialise
from oddconv.torch.sparse.core import SparseConvTensor
from oddconv.torch.sparse.geometry import LayerSettings, settings_of
from oddconv.torch.sparse.layer import Convolving, Step, WindowLayer, by_tap, check_input
from oddconv.torch.sparse.options import Activation, ConvAlgo, activated
from oddconv.torch.sparse_core.binding import Binding
from oddconv.torch.sparse_core.convolution import convolve
from oddconv.torch.sparse_core.fusion import may_fuse

_settings_attributes = operator.attrgetter(
    "subm", "transposed", "inverse", "kernel_size", "stride", "padding", "dilation", "output_padding", "indice_key"
)


def run_layer(
    layer: LayerSettings,
    x: SparseConvTensor,
    weight: Tensor,
    bias: Tensor | None,
    binding: Binding | None = None,
    norm: nn.BatchNorm1d | None = None,
    relu: bool = False,
) -> SparseConvTensor:
    """`convolve` from one sparse tensor to another, with its arguments. The caller has checked the input."""
    step = Step(layer, x, infers=binding is not None)
    if weight.dim() == 2:
        x._check_rows()
        return x.replace_feature(convolve(step, x.features, weight, bias, binding, norm, relu))
    features = convolve(step, x.features, weight, bias, binding, norm, relu)
    sites = step.sites
    if binding is None:
        return x._on(sites, features, step.records)
    return x._unchecked(features, sites.indices, sites.size, sites.batch, step.records, sites)


def _as_matrix(layer: Convolving, weight: Tensor) -> Tensor:
    """A 1x1x1 layer's weight. spconv reads its memory as [in, out], whatever its shape says."""
    return weight.reshape(layer.in_channels, layer.out_channels)


def _by_tap_in_one_call(weight: Tensor) -> Tensor:
    """`by_tap`, for a GPU's layers, which make this view anew at each call."""
    if type(weight) is not nn.Parameter or not weight.is_contiguous():
        return by_tap(weight)
    shape = weight.shape
    size = shape[1:].numel()
    return weight.as_strided((size // shape[-1], shape[-1], shape[0]), (shape[-1], 1, size))


def spconv_forward(
    layer: Convolving, input: SparseConvTensor, weight: Tensor, bias: Tensor | None, add_input: SparseConvTensor | None
) -> SparseConvTensor:
    """Convolve, add the features of `add_input`, then apply the layer's `act_type`."""
    described = settings_of(layer)
    check_input(described, input, layer.in_channels)
    out = run_layer(described, input, _as_matrix(layer, weight) if layer.conv1x1 else by_tap(weight), bias)
    if add_input is not None:
        out = out + add_input
    if layer.act_type.name == "None_":
        return out
    return out.replace_feature(activated(out.features, layer.act_type, layer.act_alpha))


class SparseConvolution(WindowLayer):
    """The base of every sparse convolution. `weight` is [out_channels, *kernel_size, in_channels / groups].

    `algo`, `fp32_accum` and `large_kernel_fast_algo` choose among spconv's kernels and have no effect: sums
    always run in at least float32. None of the activations reads `act_beta`.
    """

    act_type = Activation.None_
    scale = 1.0  # that of a layer that is not quantised, as is the next
    zero_point = 0
    _binding: Binding | None = None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints = 3,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Ints = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Activation = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        record = record_voxel_count and not inverse
        super().__init__(ndim, kernel_size, stride, padding, dilation, subm, indice_key, algo, record, name)
        check_groups(in_channels, out_channels, groups)
        self.output_padding = list(per_axis("output_padding", output_padding, ndim, 0))
        if subm + transposed + inverse > 1:
            raise ValueError(f"only one of subm={subm}, transposed={transposed} and inverse={inverse} may be set")
        if any(self.output_padding) and not transposed:
            raise ValueError(f"output_padding {output_padding} applies to transposed layers only")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.transposed = transposed
        self.inverse = inverse
        self.fp32_accum = fp32_accum
        self.act_type = act_type
        self.act_alpha = act_alpha
        self.act_beta = act_beta
        keeps_sites = subm or (max(self.stride) == 1 and not any(self.padding + self.output_padding))
        self.conv1x1 = max(self.kernel_size) == 1 and keeps_sites and groups == 1
        self.weight_shape = [out_channels, *self.kernel_size, in_channels // groups]
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()
        if device is not None:
            self.to(device)

    def reset_parameters(self) -> None:
        initialise(self.weight, self.bias)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        """Convolve `input`, add the features of `add_input` on the output's sites, and apply `act_type`."""
        plain = add_input is None and may_fuse() and getattr(self._conv_forward, "__func__", None) is _CONV_FORWARD
        if plain and self.act_type.name == "None_":
            return self._infer(input, None, relu=False)
        return self._conv_forward(self.training, input, self.weight, self.bias, add_input)

    def _conv_forward(
        self,
        training: bool,
        input: SparseConvTensor,
        weight: Tensor,
        bias: Tensor | None,
        add_input: SparseConvTensor | None = None,
        channel_scale: Tensor | None = None,
        output_scale: float | None = None,
        name: str | None = None,
        sparse_unique_name: str = "",
        act_type: Activation | None = None,
        act_alpha: float | None = None,
        act_beta: float = 0,
    ) -> SparseConvTensor:
        """`forward` with another weight and bias, as subclasses call it. The names only label spconv's timers."""
        if channel_scale is not None or output_scale is not None:
            raise ValueError("channel_scale and output_scale must be None: oddconv has no int8 layers")
        if act_type is not None and (act_type != self.act_type or act_alpha not in (None, self.act_alpha)):
            raise ValueError(f"act_type={act_type} and act_alpha={act_alpha} must be the layer's own; set them there")
        return spconv_forward(self, input, weight, bias, add_input)

    def _infer(self, x: SparseConvTensor, norm: nn.BatchNorm1d | None, relu: bool) -> SparseConvTensor:
        """Run `forward`, a batch norm in eval mode and a ReLU together, with no gradient."""
        binding = self._binding
        if binding is None:
            binding = self._binding = Binding()
        if private.buffers(self):  # the settings hold the voxel counter, which `to` replaces
            layer = settings_of(self)
        else:
            layer = binding.settings(_settings_attributes(self), settings_of, self)
        check_input(layer, x, self.in_channels)
        weight, bias = private.tensors(self, "weight", "bias")
        weight = _as_matrix(self, weight) if self.conv1x1 else binding.view(weight, _by_tap_in_one_call)
        return run_layer(layer, x, weight, bias, binding, norm, relu)

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}, groups={self.groups}, bias={self.bias is not None}"


_CONV_FORWARD = SparseConvolution._conv_forward  # which clients may override or patch


class _SubMConv(SparseConvolution):
    """Outputs at the input's sites, in its row order. The kernel is centred: stride and padding have no effect."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        **factory: Any,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(
            self.ndim, *shape, subm=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name, **factory
        )


class _SparseConv(SparseConvolution):
    """Outputs wherever a tap meets an input site, in sorted order."""

    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        options.update(indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, record_voxel_count=record_voxel_count)
        super().__init__(self.ndim, *shape, transposed=self.transposed, name=name, **options)


class _SparseInverseConv(SparseConvolution):
    """Outputs at the sites, and in the row order, that the layer with the same `indice_key` received."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        indice_key: Hashable,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        *,
        groups: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options: dict[str, Any] = {
            "algo": algo,
            "fp32_accum": fp32_accum,
            "name": name,
            "device": device,
            "dtype": dtype,
        }
        shape = in_channels, out_channels, kernel_size
        super().__init__(self.ndim, *shape, groups=groups, bias=bias, inverse=True, indice_key=indice_key, **options)


class SubMConv1d(_SubMConv):
    """Submanifold sparse convolution in 1D: features [n, C] to [n, M], at the input's sites and in its row order.

    Indices are [n, 2]: the batch, then the position.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: Has no effect, as in spconv.
        padding: Has no effect: the kernel is centred on each site.
        dilation: The distance between taps.
        groups: Splits the channels. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].

    The other arguments are described in `SubMConv3d`.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0], [0, 1], [0, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4], batch_size=1)
    >>> sparse.SubMConv1d(4, 8, 3)(x).features.shape
    torch.Size([3, 8])
    """

    ndim = 1


class SubMConv2d(_SubMConv):
    """Submanifold sparse convolution in 2D: features [n, C] to [n, M], at the input's sites and in its row order.

    Indices are [n, 3]: the batch, then the position.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: Has no effect, as in spconv.
        padding: Has no effect: the kernel is centred on each site.
        dilation: The distance between taps.
        groups: Splits the channels. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].

    The other arguments are described in `SubMConv3d`.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4], batch_size=1)
    >>> sparse.SubMConv2d(4, 8, 3)(x).features.shape
    torch.Size([3, 8])
    """

    ndim = 2


class SubMConv3d(_SubMConv):
    """Submanifold sparse convolution in 3D: features [n, C] to [n, M], at the input's sites and in its row order.

    Args:
        in_channels: C, the width of the input's features [n, C].
        out_channels: M, the width of the output's.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: Has no effect, as in spconv.
        padding: Has no effect: the kernel is centred on each site.
        dilation: The distance between taps.
        groups: Splits the channels as in `torch.nn.Conv3d`. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].
        indice_key: A name for the layer's pairs in `indice_dict`. Layers of one geometry share a rulebook without it.

    `algo`, `fp32_accum` and `large_kernel_fast_algo` tune spconv's kernels and have no effect.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> sparse.SubMConv3d(4, 8, 3)(x).features.shape
    torch.Size([3, 8])
    """

    ndim = 3


class SubMConv4d(_SubMConv):
    """Submanifold sparse convolution in 4D: features [n, C] to [n, M], at the input's sites and in its row order.

    Indices are [n, 5]: the batch, then the position.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: Has no effect, as in spconv.
        padding: Has no effect: the kernel is centred on each site.
        dilation: The distance between taps.
        groups: Splits the channels. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].

    The other arguments are described in `SubMConv3d`.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 2, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4, 4], batch_size=1)
    >>> sparse.SubMConv4d(4, 8, 3)(x).features.shape
    torch.Size([3, 8])
    """

    ndim = 4


class SparseConv1d(_SparseConv):
    """Sparse convolution in 1D: features [n, C] to [m, M], wherever the kernel covers an input site, in sorted order.

    Indices are [n, 2]: the batch, then the position.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        groups: Splits the channels. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].
        indice_key: A name by which a `SparseInverseConv1d` returns to this layer's input sites.

    The other arguments are described in `SparseConv3d`.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0], [0, 1], [0, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4], batch_size=1)
    >>> out = sparse.SparseConv1d(4, 8, 2, stride=2)(x)
    >>> out.indices.tolist(), out.spatial_shape
    ([[0, 0], [0, 1]], [2])
    """

    ndim = 1


class SparseConv2d(_SparseConv):
    """Sparse convolution in 2D: features [n, C] to [m, M], wherever the kernel covers an input site, in sorted order.

    Indices are [n, 3]: the batch, then the position.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        groups: Splits the channels. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].
        indice_key: A name by which a `SparseInverseConv2d` returns to this layer's input sites.

    The other arguments are described in `SparseConv3d`.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4], batch_size=1)
    >>> out = sparse.SparseConv2d(4, 8, 2, stride=2)(x)
    >>> out.indices.tolist(), out.spatial_shape
    ([[0, 0, 0], [0, 1, 1]], [2, 2])
    """

    ndim = 2


class SparseConv3d(_SparseConv):
    """Sparse convolution in 3D: features [n, C] to [m, M], wherever the kernel covers an input site, in sorted order.

    Args:
        in_channels: C, the width of the input's features [n, C].
        out_channels: M, the width of the output's.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows. The output's grid is that of `torch.nn.Conv3d`.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        groups: Splits the channels as in `torch.nn.Conv3d`. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].
        indice_key: A name by which a `SparseInverseConv3d` returns to this layer's input sites.
        record_voxel_count: Whether to keep the largest number of outputs, for `get_max_num_voxels`.

    `algo`, `fp32_accum` and `large_kernel_fast_algo` tune spconv's kernels and have no effect.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> out = sparse.SparseConv3d(4, 8, 2, stride=2)(x)
    >>> out.indices.tolist(), out.spatial_shape
    ([[0, 0, 0, 0], [0, 1, 1, 1]], [2, 2, 2])
    """

    ndim = 3


class SparseConv4d(_SparseConv):
    """Sparse convolution in 4D: features [n, C] to [m, M], wherever the kernel covers an input site, in sorted order.

    Indices are [n, 5]: the batch, then the position.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step between windows.
        padding: Empty cells on both sides of each axis.
        dilation: The distance between taps.
        groups: Splits the channels. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].
        indice_key: A name by which a `SparseInverseConv4d` returns to this layer's input sites.

    The other arguments are described in `SparseConv3d`.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 2, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4, 4], batch_size=1)
    >>> out = sparse.SparseConv4d(4, 8, 2, stride=2)(x)
    >>> out.indices.tolist(), out.spatial_shape
    ([[0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], [2, 2, 2, 2])
    """

    ndim = 4


class SparseConvTranspose1d(_SparseConv):
    """Transposed sparse convolution in 1D: features [n, C] to [m, M], at every tap of every site, in sorted order.

    Indices are [n, 2]: the batch, then the position. The output's grid is that of PyTorch's transposed convolutions. To
    return to an earlier layer's sites, use `SparseInverseConv1d`.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step, in the output, between the windows of neighbouring sites.
        padding: Cells cut from both ends of each axis of the output.
        dilation: The distance between taps.
        groups: Splits the channels. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].
        output_padding: By keyword only. Cells added at the far end of each axis.

    The other arguments are described in `SparseConv3d`.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0], [0, 1], [0, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4], batch_size=1)
    >>> out = sparse.SparseConvTranspose1d(4, 8, 2, stride=2)(x)
    >>> out.features.shape, out.spatial_shape
    (torch.Size([6, 8]), [8])
    """

    ndim = 1
    transposed = True


class SparseConvTranspose2d(_SparseConv):
    """Transposed sparse convolution in 2D: features [n, C] to [m, M], at every tap of every site, in sorted order.

    Indices are [n, 3]: the batch, then the position. The output's grid is that of PyTorch's transposed convolutions. To
    return to an earlier layer's sites, use `SparseInverseConv2d`.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step, in the output, between the windows of neighbouring sites.
        padding: Cells cut from both ends of each axis of the output.
        dilation: The distance between taps.
        groups: Splits the channels. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].
        output_padding: By keyword only. Cells added at the far end of each axis.

    The other arguments are described in `SparseConv3d`.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4], batch_size=1)
    >>> out = sparse.SparseConvTranspose2d(4, 8, 2, stride=2)(x)
    >>> out.features.shape, out.spatial_shape
    (torch.Size([12, 8]), [8, 8])
    """

    ndim = 2
    transposed = True


class SparseConvTranspose3d(_SparseConv):
    """Transposed sparse convolution in 3D: features [n, C] to [m, M], at every tap of every site, in sorted order.

    Indices are [n, 4]: the batch, then the position. The output's grid is that of PyTorch's transposed convolutions. To
    return to an earlier layer's sites, use `SparseInverseConv3d`.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step, in the output, between the windows of neighbouring sites.
        padding: Cells cut from both ends of each axis of the output.
        dilation: The distance between taps.
        groups: Splits the channels. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].
        output_padding: By keyword only. Cells added at the far end of each axis.

    The other arguments are described in `SparseConv3d`.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> out = sparse.SparseConvTranspose3d(4, 8, 2, stride=2)(x)
    >>> out.features.shape, out.spatial_shape
    (torch.Size([24, 8]), [8, 8, 8])
    """

    ndim = 3
    transposed = True


class SparseConvTranspose4d(_SparseConv):
    """Transposed sparse convolution in 4D: features [n, C] to [m, M], at every tap of every site, in sorted order.

    Indices are [n, 5]: the batch, then the position. The output's grid is that of PyTorch's transposed convolutions. To
    return to an earlier layer's sites, use `SparseInverseConv4d`.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: One size, or one for each axis, as are the next three.
        stride: The step, in the output, between the windows of neighbouring sites.
        padding: Cells cut from both ends of each axis of the output.
        dilation: The distance between taps.
        groups: Splits the channels. `weight` is [M, *kernel_size, C / groups].
        bias: Whether to add a learnt `bias` [M].
        output_padding: By keyword only. Cells added at the far end of each axis.

    The other arguments are described in `SparseConv3d`.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 2, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4, 4], batch_size=1)
    >>> out = sparse.SparseConvTranspose4d(4, 8, 2, stride=2)(x)
    >>> out.features.shape, out.spatial_shape
    (torch.Size([48, 8]), [8, 8, 8, 8])
    """

    ndim = 4
    transposed = True


class SparseInverseConv1d(_SparseInverseConv):
    """Upsampling in 1D: features [m, C] to [n, M], at the sites and in the row order that an earlier layer received.

    Indices are [n, 2]: the batch, then the position.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: That of the earlier layer, whose stride, padding and dilation are used too.
        indice_key: The key of that strided, transposed or pooling layer.
        bias: Whether to add a learnt `bias` [M].

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0], [0, 1], [0, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4], batch_size=1)
    >>> coarse = sparse.SparseConv1d(4, 8, 2, stride=2, indice_key="down")(x)
    >>> torch.equal(sparse.SparseInverseConv1d(8, 4, 2, indice_key="down")(coarse).indices, indices)
    True
    """

    ndim = 1


class SparseInverseConv2d(_SparseInverseConv):
    """Upsampling in 2D: features [m, C] to [n, M], at the sites and in the row order that an earlier layer received.

    Indices are [n, 3]: the batch, then the position.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: That of the earlier layer, whose stride, padding and dilation are used too.
        indice_key: The key of that strided, transposed or pooling layer.
        bias: Whether to add a learnt `bias` [M].

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4], batch_size=1)
    >>> coarse = sparse.SparseConv2d(4, 8, 2, stride=2, indice_key="down")(x)
    >>> torch.equal(sparse.SparseInverseConv2d(8, 4, 2, indice_key="down")(coarse).indices, indices)
    True
    """

    ndim = 2


class SparseInverseConv3d(_SparseInverseConv):
    """Upsampling in 3D: features [m, C] to [n, M], at the sites and in the row order that an earlier layer received.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: That of the earlier layer, whose stride, padding and dilation are used too.
        indice_key: The key of that strided, transposed or pooling layer.
        bias: Whether to add a learnt `bias` [M].

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> coarse = sparse.SparseConv3d(4, 8, 2, stride=2, indice_key="down")(x)
    >>> torch.equal(sparse.SparseInverseConv3d(8, 4, 2, indice_key="down")(coarse).indices, indices)
    True
    """

    ndim = 3


class SparseInverseConv4d(_SparseInverseConv):
    """Upsampling in 4D: features [m, C] to [n, M], at the sites and in the row order that an earlier layer received.

    Indices are [n, 5]: the batch, then the position.

    Args:
        in_channels: C.
        out_channels: M.
        kernel_size: That of the earlier layer, whose stride, padding and dilation are used too.
        indice_key: The key of that strided, transposed or pooling layer.
        bias: Whether to add a learnt `bias` [M].

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 2, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4, 4], batch_size=1)
    >>> coarse = sparse.SparseConv4d(4, 8, 2, stride=2, indice_key="down")(x)
    >>> torch.equal(sparse.SparseInverseConv4d(8, 4, 2, indice_key="down")(coarse).indices, indices)
    True
    """

    ndim = 4


DEFAULT_SPARSE_CONV_TYPES = {
    layer for family in (_SubMConv, _SparseConv, _SparseInverseConv) for layer in family.__subclasses__()
}
