"""The package `DCNv4` and its `ext`. The launch shapes that its functions take tune its own kernels."""

from typing import Any

import torch
from torch import Tensor

from oddconv.compat.libraries.dcn.v3 import Settings, split_settings
from oddconv.torch.dcn import DCNv4
from oddconv.torch.functional import AGGREGATE_OPS
from oddconv.torch.widths import widened

__all__ = ["DCNv4", "DCNv4Function", "dcnv4_backward", "dcnv4_forward"]


def _aggregate(value: Tensor, offset_mask: Tensor, settings: Settings, remove_center: int, softmax: bool) -> Tensor:
    """DCNv4's aggregation of `value` [N, H, W, C].

    `offset_mask` has each group's offsets and then its mask, and padding after the last group.
    """
    points = settings.points(remove_center)
    if offset_mask.dim() != 4 or offset_mask.shape[3] < settings.group * points * 3:
        raise ValueError(
            f"offset_mask must have shape (N, H, W, {settings.group * points * 3}), got {offset_mask.shape}"
        )
    by_group = offset_mask[..., : settings.group * points * 3].unflatten(3, (settings.group, 3 * points))
    offset, mask = by_group[..., : 2 * points], by_group[..., 2 * points :]
    mask = widened(mask).softmax(-1) if softmax else mask
    out: Tensor = AGGREGATE_OPS["open"](*settings.call(value, offset.flatten(3), mask.flatten(3), remove_center))
    return out.movedim(1, -1).contiguous()


def dcnv4_forward(value: Tensor, offset_mask: Tensor, *arguments: Any) -> Tensor:
    settings, (_, remove_center, _, _, softmax) = split_settings(arguments)
    return _aggregate(value, offset_mask, settings, remove_center, softmax)


def dcnv4_backward(value: Tensor, offset_mask: Tensor, *arguments: Any) -> list[Tensor]:
    settings, (_, grad, remove_center, _, _, softmax) = split_settings(arguments)
    with torch.enable_grad():
        leaves = value.detach().requires_grad_(), offset_mask.detach().requires_grad_()
        return list(torch.autograd.grad(_aggregate(*leaves, settings, remove_center, softmax), leaves, grad))


class DCNv4Function:
    @staticmethod
    def apply(value: Tensor, offset_mask: Tensor, *arguments: Any) -> Tensor:
        settings, (_, remove_center) = split_settings(arguments)
        return _aggregate(value, offset_mask, settings, remove_center, softmax=False)
