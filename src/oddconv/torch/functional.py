"""The operators on dense tensors. Channels-last input gives channels-last output."""

import operator
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from oddconv.base.checks import Ints, integers
from oddconv.ops.aggregate import AGGREGATE
from oddconv.ops.deform import DEFORM
from oddconv.ops.sampling import Border
from oddconv.ops.transposed import TRANSPOSED
from oddconv.torch import export
from oddconv.torch.engine.library import Op

_OPEN = {"border": "open"}
_DEFORM = {
    "zeros": Op("deform_conv", DEFORM, exported=export.deform_conv),
    "open": Op("deform_conv_open", DEFORM, fixed=_OPEN, exported=export.deform_conv),
}
AGGREGATE_OPS = {
    "zeros": Op("deform_aggregate2d", AGGREGATE, exported=export.deform_aggregate),
    "open": Op("deform_aggregate2d_open", AGGREGATE, fixed=_OPEN, exported=export.deform_aggregate),
}
_TRANSPOSED = Op("depthwise_conv_transpose2d", TRANSPOSED, lowers=True, exported=export.conv_transpose)


def _ints(name: str, value: Any) -> tuple[int, ...]:
    """`integers`, in a form that Dynamo can trace."""
    if isinstance(value, int):
        return (operator.index(value),)
    return tuple([operator.index(item) for item in value]) if is_compiling() else integers(name, value)


def deform_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    rank: int = 2,
    border: Border = "zeros",
) -> Tensor:
    """In any number of axes, and with torchvision's border rule or with mmcv's."""
    if isinstance(input, Tensor) and input.dim() != rank + 2:
        raise ValueError(f"input must have shape (N, C, {', '.join('DHW'[-rank:])}), got {tuple(input.shape)}")
    out: Tensor = _DEFORM[border](
        {"x": input, "offset": offset, "weight": weight, "bias": bias, "mask": mask},
        {
            "stride": _ints("stride", stride),
            "padding": _ints("padding", padding),
            "dilation": _ints("dilation", dilation),
        },
    )
    return out


def aggregate(
    x: Tensor,
    offset: Tensor,
    mask: Tensor,
    *,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    offset_scale: float,
    remove_center: bool,
    border: Border,
) -> Tensor:
    attributes = {
        "kernel_size": _ints("kernel_size", kernel_size),
        "stride": _ints("stride", stride),
        "padding": _ints("padding", padding),
        "dilation": _ints("dilation", dilation),
        "offset_scale": float(offset_scale),
        "remove_center": bool(remove_center),
    }
    out: Tensor = AGGREGATE_OPS[border]({"x": x, "offset": offset, "mask": mask}, attributes)
    return out


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Convolve `input` [N, C, H, W] with `weight` [M, C / groups, kh, kw], each tap moved by its offset.

    The arguments are torchvision's. `offset` is [N, G * kh * kw * 2, oH, oW], its channels running (offset
    group, tap, [dy, dx]). `mask` is [N, G * kh * kw, oH, oW] and multiplies the samples.
    """
    return deform_conv(input, offset, weight, bias, mask, stride=stride, padding=padding, dilation=dilation)


def deform_conv1d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """`deform_conv2d` for `input` [N, C, W], with one offset per tap."""
    return deform_conv(input, offset, weight, bias, mask, stride=stride, padding=padding, dilation=dilation, rank=1)


def deform_conv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """`deform_conv2d` for `input` [N, C, D, H, W], with offsets (dz, dy, dx) for each tap."""
    return deform_conv(input, offset, weight, bias, mask, stride=stride, padding=padding, dilation=dilation, rank=3)


def deform_aggregate2d(
    x: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """The core of DCNv3 and DCNv4, as `oddconv.deform_aggregate2d`: a mask-weighted sum of moved samples."""
    return aggregate(
        x,
        offset,
        mask,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        offset_scale=offset_scale,
        remove_center=remove_center,
        border="zeros",
    )


def depthwise_conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
) -> Tensor:
    """Transposed convolution of each channel of `x` [N, C, H, W] with `weight` [C, multiplier, kh, kw]."""
    attributes = {
        "stride": _ints("stride", stride),
        "padding": _ints("padding", padding),
        "output_padding": _ints("output_padding", output_padding),
        "dilation": _ints("dilation", dilation),
    }
    out: Tensor = _TRANSPOSED({"x": x, "weight": weight, "bias": bias}, attributes)
    return out
