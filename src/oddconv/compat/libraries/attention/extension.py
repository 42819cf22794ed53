"""Deformable DETR's `MultiScaleDeformableAttention`, which is also `groundingdino._C`.

`im2col_step` sizes a buffer that our kernels do not have.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oddconv.kernels.gpu import assertions
from oddconv.torch import levels
from oddconv.torch.attention import attention_op, deform_attention, is_exported

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def _first_pixels(shapes: Tensor) -> Tensor:
    sizes = shapes[..., 0] * shapes[..., 1]
    return sizes.cumsum(0) - sizes


def _check_starts(shapes: Tensor, starts: Tensor) -> None:
    """Refuse levels that do not lie one after another.

    On a GPU it does not wait for the answer, and a compiled graph asks when it runs.
    """
    firsts = _first_pixels(shapes)
    at_once = starts.is_cpu and not is_compiling()
    message = "level_start_index must place the levels one after another, as the running sum of H * W from 0"
    if starts.shape != firsts.shape or (at_once and not torch.equal(starts.long(), firsts)):
        raise ValueError(f"{message}, got {starts.tolist()} for {shapes.tolist()}")
    if not at_once:
        assertions.require((starts == firsts).all(), message)


def ms_deform_attn_forward(
    value: Tensor, shapes: Tensor, level_start_index: Tensor, locations: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    # The exporters drop assertions, so there wrong starts make the levels empty, which stops a run.
    """`deform_attention`, with the arguments of the compiled function."""
    sizes = shapes * (level_start_index == _first_pixels(shapes)).long().min() if is_exported() else shapes
    out = deform_attention(value, sizes, locations, weights)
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
    """The gradients of `value`, `locations` and `weights`, given the output's."""
    operands = {"value": value, "shapes": levels.beside(value, shapes), "locations": locations, "weights": weights}
    grads = attention_op.gradients(grad, operands, {})
    return [grads["value"], grads["locations"], grads["weights"]]
