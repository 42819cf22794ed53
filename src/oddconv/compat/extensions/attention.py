"""Deformable DETR's `MultiScaleDeformableAttention`, which is also `groundingdino._C`.

`im2col_step` sizes a buffer that our kernels do not have.
"""

import torch
from torch import Tensor

from oddconv.torch import levels, private
from oddconv.torch.attention import attention_op, deform_attention

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def _check_starts(shapes: Tensor, starts: Tensor) -> None:
    """On a GPU it does not wait for the answer."""
    sizes = shapes.prod(-1)
    message = "level_start_index must place the levels one after another, as the running sum of H * W from 0"
    if starts.shape != sizes.shape or (starts.is_cpu and not torch.equal(starts.long(), sizes.cumsum(0) - sizes)):
        raise ValueError(f"{message}, got {starts.tolist()} for {shapes.tolist()}")
    if not starts.is_cpu:
        private.assert_on_device((starts == sizes.cumsum(0) - sizes).all(), message)


def ms_deform_attn_forward(
    value: Tensor, shapes: Tensor, level_start_index: Tensor, locations: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    out = deform_attention(value, shapes, locations, weights)
    _check_starts(shapes, level_start_index)
    return out


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    level_start_index: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    operands = {"value": value, "shapes": levels.beside(value, shapes), "locations": locations, "weights": weights}
    grads = attention_op.gradients(grad, operands, {})
    return [grads["value"], grads["locations"], grads["weights"]]
