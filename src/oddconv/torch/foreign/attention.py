"""The pure PyTorch deformable attention of mmcv, Grounding DINO and Hugging Face's models, on our kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from oddconv.torch.attention import deform_attention


def multi_scale_deformable_attention(
    value: Tensor,
    value_spatial_shapes: Tensor | Sequence[tuple[int, int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """`deform_attention` that takes operands of mixed precision, as the originals do through `grid_sample`."""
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
    """`forward` of Hugging Face's `MultiScaleDeformableAttention`, which takes the levels from the list alone."""
    return multi_scale_deformable_attention(value, value_spatial_shapes_list, sampling_locations, attention_weights)
