"""mmcv's deformable attention, whose gradients go into tensors that the caller made."""

from torch import Tensor

from oddconv.compat.libraries.attention import extension
from oddconv.compat.libraries.attention.extension import ms_deform_attn_forward

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    level_start_index: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad: Tensor,
    value_grad: Tensor,
    locations_grad: Tensor,
    weights_grad: Tensor,
    im2col_step: int,
) -> None:
    grads = extension.ms_deform_attn_backward(value, shapes, level_start_index, locations, weights, grad, im2col_step)
    for target, found in zip((value_grad, locations_grad, weights_grad), grads, strict=True):
        target.copy_(found)
