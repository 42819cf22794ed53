"""Sparse convolutions, with the arguments and the checkpoints of spconv 2.3."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddconv.base.checks import Ints, per_axis
from oddconv.ops import spread
from oddconv.torch.layers import check_groups, initialise
from oddconv.torch.sparse import custom_ops, every_row, export
from oddconv.torch.sparse.core import SparseConvTensor
from oddconv.torch.sparse.geometry import Layer, layer_of
from oddconv.torch.sparse.inference import Inference, is_fusable, may_fuse
from oddconv.torch.sparse.layer import Convolving, WindowLayer, by_tap, check_input, spread_step, step
from oddconv.torch.sparse.options import Activation, ConvAlgo, activated
from oddconv.torch.widths import widened


def _spread(layer: Layer, x: SparseConvTensor, filters: Tensor, bias: Tensor | None) -> SparseConvTensor:
    (own, rows, _), repeats, sites, indice_dict = spread_step(layer, x)
    (taps, _, width), groups = filters.shape, x.features.shape[1] // filters.shape[1]
    if bias is not None:
        bias = spread.by_group(widened(bias).expand(1, taps, width), groups)[0]  # its gradient sums the taps
    operands = {"features": x.features, "weight": spread.side_by_side(filters, groups), "table": own, "bias": bias}
    wide = every_row.call(custom_ops.sparse_conv, operands, {}, repeats)
    unsorted = spread.taps_apart(wide, taps, groups).flatten(0, 1)
    return x._on(sites, unsorted.index_select(0, rows), indice_dict)


def pointwise(x: SparseConvTensor, weight: Tensor, bias: Tensor | None) -> SparseConvTensor:
    """Multiply each row by a `weight` [C, M]."""
    x._check_rows()
    return x.replace_feature(functional.linear(x.features, weight.t(), bias))


def convolve(layer: Layer, x: SparseConvTensor, filters: Tensor, bias: Tensor | None) -> SparseConvTensor:
    """Run a convolution whose weight reads as `filters` [taps, C / groups, M]. The caller has checked its input."""
    if not (torch.compiler.is_compiling() or export.active()) and spread.spreads(layer.geometry):
        return _spread(layer, x, filters, bias)
    table, repeats, sites, indice_dict = step(layer, x)
    if export.active():
        features = export.sparse_conv(x.features, filters, table.array, bias, sites.sites.array.shape[0])
    else:
        operands = {"features": x.features, "weight": filters, "table": table, "bias": bias}
        features = every_row.call(custom_ops.sparse_conv, operands, {}, repeats)
    return x._on(sites, features, indice_dict)


def spconv_forward(
    layer: Convolving, input: SparseConvTensor, weight: Tensor, bias: Tensor | None, add_input: SparseConvTensor | None
) -> SparseConvTensor:
    """Convolve, add the features of `add_input`, then apply the layer's `act_type`."""
    described = layer_of(layer)
    check_input(described, input, layer.in_channels)
    if layer.conv1x1:  # spconv reads this weight's memory as (in, out), whatever its shape says
        out = pointwise(input, weight.reshape(layer.in_channels, layer.out_channels), bias)
    else:
        out = convolve(described, input, by_tap(weight), bias)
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
    scale, zero_point = 1.0, 0  # those of a layer that is not quantised
    _inference: Inference | None = None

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
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.transposed, self.inverse, self.fp32_accum = transposed, inverse, fp32_accum
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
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
        plain = add_input is None and may_fuse() and getattr(self._conv_forward, "__func__", None) is _CONV_FORWARD
        if plain and is_fusable(self):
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
        """`forward`, a batch norm in eval mode and a ReLU as one kernel, which has no gradient."""
        if self._inference is None:
            self._inference = Inference()
        return self._inference.run(self, x, norm, relu)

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
    ndim = 1


class SubMConv2d(_SubMConv):
    ndim = 2


class SubMConv3d(_SubMConv):
    ndim = 3


class SubMConv4d(_SubMConv):
    ndim = 4


class SparseConv1d(_SparseConv):
    ndim = 1


class SparseConv2d(_SparseConv):
    ndim = 2


class SparseConv3d(_SparseConv):
    ndim = 3


class SparseConv4d(_SparseConv):
    ndim = 4


class SparseConvTranspose1d(_SparseConv):
    ndim, transposed = 1, True


class SparseConvTranspose2d(_SparseConv):
    ndim, transposed = 2, True


class SparseConvTranspose3d(_SparseConv):
    ndim, transposed = 3, True


class SparseConvTranspose4d(_SparseConv):
    ndim, transposed = 4, True


class SparseInverseConv1d(_SparseInverseConv):
    ndim = 1


class SparseInverseConv2d(_SparseInverseConv):
    ndim = 2


class SparseInverseConv3d(_SparseInverseConv):
    ndim = 3


class SparseInverseConv4d(_SparseInverseConv):
    ndim = 4


DEFAULT_SPARSE_CONV_TYPES = {
    layer for family in (_SubMConv, _SparseConv, _SparseInverseConv) for layer in family.__subclasses__()
}
