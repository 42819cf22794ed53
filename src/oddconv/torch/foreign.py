"""Other libraries' functions and `forward` methods, on our kernels. None of those libraries is imported here."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from oddconv.base.checks import Ints
from oddconv.torch.attention import deform_attention
from oddconv.torch.functional import deform_conv
from oddconv.torch.layers import split_prediction
from oddconv.torch.sparse import conv, mmcv_layers, pool
from oddconv.torch.sparse.core import SparseConvTensor
from oddconv.torch.sparse.geometry import Windowed, layer_of
from oddconv.torch.sparse.layer import Convolving
from oddconv.torch.sparse.ops import get_conv_output_size


class Deformable(Protocol):
    """A deformable layer of torchvision's or mmcv's. The last two attributes are mmcv's."""

    weight: Tensor
    bias: Tensor | None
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
    input, weight = input.type_as(offset), weight.type_as(offset)
    return deform_conv(
        input, offset, weight, bias, mask, stride=stride, padding=padding, dilation=dilation, border="open"
    )


def _as_mmcv_reads(name: str, values: Tensor, shape: list[int]) -> Tensor:
    """mmcv reshapes the first values of each image, however many it has. DyHead's checkpoints depend on that."""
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
    options = layer.stride, layer.padding, layer.dilation, layer.groups, layer.deform_groups
    return mmcv_modulated_deform_conv2d(x, offset, mask, layer.weight, getattr(layer, "bias", None), *options)


def mmcv_pack_forward(layer: Deformable, x: Tensor) -> Tensor:
    return mmcv_forward(layer, x, layer.conv_offset(x))


def mmcv_modulated_pack_forward(layer: Deformable, x: Tensor) -> Tensor:
    return mmcv_forward(layer, x, *split_prediction(layer.conv_offset(x)))


def multi_scale_deformable_attention(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """What stands for a function of `grid_sample`, which also takes operands of mixed precision."""
    exact = torch.promote_types(value.dtype, torch.float32)
    locations, weights = (x if x.dtype == value.dtype else x.to(exact) for x in (sampling_locations, attention_weights))
    return deform_attention(value, value_spatial_shapes, locations, weights)


def transformers_attention_forward(
    layer: nn.Module,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: list[tuple[int, int]],
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    """The original reads the list of shapes alone, too."""
    return multi_scale_deformable_attention(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _adopted(x: Any) -> SparseConvTensor:
    ours = SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size, indice_dict=x.indice_dict)
    ours._sites = getattr(x, "_sites", None)
    return ours


def _handed_back(ours: SparseConvTensor, like: Any) -> Any:
    """A result in the class of sparse tensor that the layer was given."""
    theirs = type(like)(ours.features, ours.indices, ours.spatial_shape, ours.batch_size, like.grid)
    theirs.indice_dict, theirs._sites = ours.indice_dict, ours._sites
    return theirs


def spconv_forward(layer: Convolving, input: Any, add_input: Any = None) -> Any:
    added = None if add_input is None else _adopted(add_input)
    return _handed_back(conv.spconv_forward(layer, _adopted(input), layer.weight, layer.bias, added), input)


def pool_forward(mode: str) -> Callable[[Windowed, Any], Any]:
    return lambda layer, input: _handed_back(pool.pool(layer_of(layer), _adopted(input), mode), input)


def mmcv_sparse_forward(layer: Convolving, input: Any) -> Any:
    return _handed_back(mmcv_layers.convolution(layer, _adopted(input)), input)


def mmcv_pool_forward(layer: Windowed, input: Any) -> Any:
    return _handed_back(mmcv_layers.max_pool(layer, _adopted(input)), input)
