"""InternImage's `DCNv3`. Tensors are [N, H, W, C], and `im2col_step` sizes a buffer that our kernels do not have."""

from typing import Any, NamedTuple

from torch import Tensor

from oddconv.base.checks import AttributeValues
from oddconv.torch.engine.bridge import Tensors
from oddconv.torch.functional import AGGREGATE_OPS

__all__ = ["dcnv3_backward", "dcnv3_forward"]


class OpArguments(NamedTuple):
    """The arguments of our aggregation op, each by its name."""

    operands: Tensors
    attributes: AttributeValues


class Settings(NamedTuple):
    """What the originals take by position, after their tensors."""

    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    group: int
    group_channels: int
    offset_scale: float

    def points(self, remove_center: int) -> int:
        """How many points each group samples."""
        return self.kernel_h * self.kernel_w - bool(remove_center)

    def call(self, x: Tensor, offset: Tensor, mask: Tensor, remove_center: int) -> OpArguments:
        """Check tensors [N, H, W, C] against these settings, and put both as our op takes them."""
        if x.dim() != 4 or x.shape[3] != self.group * self.group_channels:
            raise ValueError(f"input must have shape (N, H, W, {self.group * self.group_channels}), got {x.shape}")
        if mask.shape[-1] != self.group * self.points(remove_center):
            raise ValueError(f"mask must have {self.group} * {self.points(remove_center)} channels, got {mask.shape}")
        attributes: AttributeValues = {
            "kernel_size": (self.kernel_h, self.kernel_w),
            "stride": (self.stride_h, self.stride_w),
            "padding": (self.pad_h, self.pad_w),
            "dilation": (self.dilation_h, self.dilation_w),
            "offset_scale": float(self.offset_scale),
            "remove_center": bool(remove_center),
        }
        return OpArguments(
            {"x": x.movedim(-1, 1), "offset": offset.movedim(-1, 1), "mask": mask.movedim(-1, 1)}, attributes
        )


def split_settings(arguments: tuple[Any, ...]) -> tuple[Settings, tuple[Any, ...]]:
    """The settings at the start of a call's positional arguments, and the arguments after them."""
    return Settings._make(arguments[: len(Settings._fields)]), arguments[len(Settings._fields) :]


def dcnv3_forward(input: Tensor, offset: Tensor, mask: Tensor, *arguments: Any) -> Tensor:
    """DCNv3's aggregation. After the `Settings` come `im2col_step` and, since version 1.1, `remove_center`."""
    settings, (_, *remove_center) = split_settings(arguments)
    out: Tensor = AGGREGATE_OPS["open"](*settings.call(input, offset, mask, any(remove_center)))
    return out.movedim(1, -1).contiguous()


def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients of the three tensors. The output's gradient comes between the `Settings` and `im2col_step`."""
    settings, (grad, _, *remove_center) = split_settings(arguments)
    grads = AGGREGATE_OPS["open"].gradients(
        grad.movedim(-1, 1), *settings.call(input, offset, mask, any(remove_center))
    )
    return [grads[name].movedim(1, -1).contiguous() for name in ("x", "offset", "mask")]
