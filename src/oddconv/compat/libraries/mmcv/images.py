"""mmcv's functions for detectors on images: NMS and RoIAlign by torchvision, the focal loss, and deformable pooling."""

from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from oddconv.torch import roi_pool
from oddconv.torch.widths import computing_dtype, widened

__all__ = [
    "deform_roi_pool_backward",
    "deform_roi_pool_forward",
    "nms",
    "roi_align_backward",
    "roi_align_forward",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
]


def _torchvision(function: str) -> ModuleType:
    try:
        from torchvision import ops
    except ImportError as error:
        raise ImportError(f"oddconv leaves mmcv's {function} to torchvision: pip install torchvision") from error
    module: ModuleType = ops
    return module


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """NMS on upright boxes, which returns the kept rows. `offset` is added to the sides."""
    corners = boxes.to(computing_dtype(boxes, scores)) + boxes.new_tensor([0, 0, offset, offset])
    kept: Tensor = _torchvision("nms").nms(corners, scores.to(corners.dtype), iou_threshold)
    return kept


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != 1:
        raise NotImplementedError("mmcv's roi_align with pool_mode='max' is not part of oddconv; use 'avg'")
    roi_pool.check_rois(input, rois)
    input = widened(input)
    size = aligned_height, aligned_width
    roi_align = _torchvision("roi_align").roi_align
    output.copy_(roi_align(input, rois.to(input.dtype), size, spatial_scale, sampling_ratio, aligned))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    grad = widened(grad_output)
    backward = torch.ops.torchvision._roi_align_backward
    sizes = aligned_height, aligned_width, *grad_input.shape
    grad_input.copy_(backward(grad, rois.to(grad.dtype), spatial_scale, *sizes, sampling_ratio, aligned))


def _focal_loss(input: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    """The sigmoid focal loss of each logit of `input` [N, classes].

    A target past the last class is the background. With a `weight`, which has no entry for it, it is refused.
    """
    if not input.is_floating_point():
        raise TypeError(f"input must be a tensor of floats, got {input.dtype}; convert it with .float()")
    if weight.numel() and target.is_cpu and (unweighted := (target < 0) | (target >= len(weight))).any():
        raise ValueError(f"target has the class {target[unweighted][0]}, but weight has only 0 to {len(weight) - 1}")
    positive = target[:, None] == torch.arange(input.shape[1], device=input.device)
    logits = torch.where(positive, input, -input)
    loss = -functional.logsigmoid(logits) * (gamma * functional.logsigmoid(-logits)).exp()
    loss = torch.where(positive, alpha * loss, (1 - alpha) * loss)
    return loss * weight.index_select(0, target)[:, None] if weight.numel() else loss


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_focal_loss(widened(input), target, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    with torch.enable_grad():
        leaf = widened(input).detach().requires_grad_()
        (grad,) = torch.autograd.grad(_focal_loss(leaf, target, weight, gamma, alpha).sum(), leaf)
    grad_input.copy_(grad)


def deform_roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    """Deformable RoI pooling, into `output`. An empty `offset` stands for none."""
    pooling = roi_pool.Pooling((pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma)
    roi_pool.pool(input, rois, offset if offset.numel() else None, pooling, output)


def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    pooling = roi_pool.Pooling((pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma)
    moved = offset if offset.numel() else None
    roi_pool.pool_gradients(grad_output, input, rois, moved, pooling, grad_input, grad_offset)
