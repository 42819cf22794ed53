"""mmcv's deformable convolutions on our kernels. Its sparse layers are in `sparse`."""

import math
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from oddconv.base.checks import Ints
from oddconv.torch.functional import deform_conv
from oddconv.torch.layers import split_prediction
from oddconv.torch.sparse.ops import get_conv_output_size


class Deformable(Protocol):
    """What we read of a deformable layer of mmcv's. Only the `Pack` layers have `conv_offset`."""

    weight: Tensor
    stride: Ints
    padding: Ints
    dilation: Ints
    groups: int
    deform_groups: int
    conv_offset: nn.Module


def _pair(value: Ints) -> Sequence[int]:
    return (value, value) if isinstance(value, int) else value


def mmcv_modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """`mmcv.ops.modulated_deform_conv2d`. As there, the offset's dtype is that of the result."""
    if input.dim() != 4 or weight.dim() != 4:
        raise ValueError(f"input and weight must have four axes, got {tuple(input.shape)} and {tuple(weight.shape)}")
    if groups * weight.shape[1] != input.shape[1]:
        raise ValueError(
            f"groups={groups} and a weight of shape {tuple(weight.shape)} do not fit {input.shape[1]} channels"
        )
    size = get_conv_output_size(input.shape[2:], weight.shape[2:], _pair(stride), _pair(padding), _pair(dilation))
    points = deform_groups * weight.shape[2] * weight.shape[3]
    offset = _as_mmcv_reads("offset", offset, [2 * points, *size])
    mask = None if mask is None else _as_mmcv_reads("mask", mask, [points, *size]).type_as(offset)
    bias = None if bias is None else bias.type_as(offset)
    input = input.type_as(offset)
    weight = weight.type_as(offset)
    return deform_conv(
        input, offset, weight, bias, mask, stride=stride, padding=padding, dilation=dilation, border="open"
    )


def _as_mmcv_reads(name: str, values: Tensor, shape: list[int]) -> Tensor:
    """An offset or a mask, cut to `shape` for each image.

    mmcv reshapes the first values of each image, however many it has. DyHead's checkpoints depend on that.
    """
    if list(values.shape[1:]) == shape:
        return values
    if values.dim() != 4 or any(given < needed for given, needed in zip(values.shape[1:], shape, strict=True)):
        raise ValueError(
            f"{name} must have shape {(values.shape[0], *shape)} or a larger one, got {tuple(values.shape)}"
        )
    return values.flatten(1)[:, : math.prod(shape)].reshape(values.shape[0], *shape)


def mmcv_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """`mmcv.ops.deform_conv2d`. `im2col_step` sizes a buffer that our kernels do not have."""
    if bias is not False:
        raise ValueError(f"bias must be False, as in mmcv, got {bias!r}; modulated_deform_conv2d takes one")
    window = stride, padding, dilation
    return mmcv_modulated_deform_conv2d(input, offset, None, weight, None, *window, groups, deform_groups)


def mmcv_forward(layer: Deformable, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
    """`forward` of `DeformConv2d` and `ModulatedDeformConv2d`."""
    options = layer.stride, layer.padding, layer.dilation, layer.groups, layer.deform_groups
    return mmcv_modulated_deform_conv2d(x, offset, mask, layer.weight, getattr(layer, "bias", None), *options)


def mmcv_pack_forward(layer: Deformable, x: Tensor) -> Tensor:
    """`forward` of `DeformConv2dPack`, which predicts its own offsets."""
    return mmcv_forward(layer, x, layer.conv_offset(x))


def mmcv_modulated_pack_forward(layer: Deformable, x: Tensor) -> Tensor:
    """`forward` of `ModulatedDeformConv2dPack`, which predicts its own offsets and mask."""
    return mmcv_forward(layer, x, *split_prediction(layer.conv_offset(x)))
