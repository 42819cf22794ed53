"""The operators on dense tensors. Channels-last input gives channels-last output."""

import operator
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from oddconv.base.checks import AttributeValues, Ints, integers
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
    """Deformable convolution in `rank` spatial axes. `border` is "zeros" for torchvision's rule, "open" for mmcv's."""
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
    """`deform_aggregate2d` with a choice of border rule."""
    attributes: AttributeValues = {
        "kernel_size": _ints("kernel_size", kernel_size),
        "stride": _ints("stride", stride),
        "padding": _ints("padding", padding),
        "dilation": _ints("dilation", dilation),
        "offset_scale": float(offset_scale),
        "remove_center": bool(remove_center),
    }
    return AGGREGATE_OPS[border]({"x": x, "offset": offset, "mask": mask}, attributes)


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
    """Deformable convolution (DCNv1 and DCNv2): each tap samples the image at a position moved by its offset.

    Samples are bilinear, and zero outside the image. The arguments are those of `torchvision.ops.deform_conv2d`.

    Args:
        input: Images, [N, C, H, W].
        offset: How far each tap moves, in pixels, [N, G * kh * kw * 2, oH, oW]. Its channels run (offset group, tap,
            [dy, dx]).
        weight: [M, C / groups, kh, kw]. The groups, and the G offset groups, follow from the shapes.
        bias: [M].
        mask: A factor for each sample, as in DCNv2, [N, G * kh * kw, oH, oW].
        stride: The window's step: one integer, or one for each axis.
        padding: Zeros around the input: one integer, or one for each axis.
        dilation: The spacing of the kernel's taps.

    Returns:
        [N, M, oH, oW], sized as by an ordinary convolution.

    >>> import torch
    >>> import oddconv.torch
    >>> offset = torch.zeros(1, 18, 3, 3)
    >>> oddconv.torch.deform_conv2d(torch.ones(1, 4, 5, 5), offset, torch.ones(8, 4, 3, 3)).shape
    torch.Size([1, 8, 3, 3])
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
    """Deformable convolution along one axis. See `deform_conv2d` for the arguments' meanings.

    The input is [N, C, W], `offset` [N, G * k, oW], `weight` [M, C / groups, k] and `mask` [N, G * k, oW]. Returns [N,
    M, oW].

    >>> import torch
    >>> import oddconv.torch
    >>> oddconv.torch.deform_conv1d(torch.ones(1, 4, 5), torch.zeros(1, 3, 3), torch.ones(8, 4, 3))[0, 0]
    tensor([12., 12., 12.])
    """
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
    """Deformable convolution of volumes. See `deform_conv2d` for the arguments' meanings.

    The input is [N, C, D, H, W], `weight` [M, C / groups, kd, kh, kw] and `mask` [N, G * taps, oD, oH, oW]. `offset` is
    [N, G * taps * 3, oD, oH, oW], with (dz, dy, dx) for each tap. Returns [N, M, oD, oH, oW].

    >>> import torch
    >>> import oddconv.torch
    >>> offset = torch.zeros(1, 24, 2, 2, 2)
    >>> oddconv.torch.deform_conv3d(torch.ones(1, 4, 3, 3, 3), offset, torch.ones(8, 4, 2, 2, 2)).shape
    torch.Size([1, 8, 2, 2, 2])
    """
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
    """The core of DCNv3 and DCNv4: a mask-weighted sum of bilinear samples at each window's moved points.

    Args:
        x: Images, [N, C, H, W]. The channels form G groups.
        offset: How far each point moves, in pixels, [N, G * points * 2, oH, oW]. In DCNv3's order, the points go column
            by column, each as (dx, dy).
        mask: Each sample's weight, [N, G * points, oH, oW].
        kernel_size: The window, which has kh * kw points.
        stride: The window's step: one integer, or one for each axis.
        padding: Zeros around the input: one integer, or one for each axis.
        dilation: The spacing of the kernel's taps.
        offset_scale: Stretches the window and the offsets about its centre.
        remove_center: Whether to leave out the window's central point.

    Returns:
        [N, C, oH, oW].

    >>> import torch
    >>> import oddconv.torch
    >>> mask = torch.full((1, 9, 1, 1), 0.5)
    >>> oddconv.torch.deform_aggregate2d(torch.ones(1, 4, 3, 3), torch.zeros(1, 18, 1, 1), mask, 3).flatten()
    tensor([4.5000, 4.5000, 4.5000, 4.5000])
    """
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
    """Transposed convolution of each channel on its own: `conv_transpose2d` with `groups` equal to C.

    Args:
        x: Images, [N, C, H, W].
        weight: [C, multiplier, kh, kw].
        bias: [C * multiplier].
        stride: The upsampling factor: one integer, or one for each axis.
        padding: How much is cropped from the output's edges.
        output_padding: How much the far edges are extended before that.
        dilation: The spacing of the kernel's taps.

    Returns:
        [N, C * multiplier, oH, oW], where oH = (H - 1) * stride - 2 * padding + dilation * (kh - 1) + output_padding +
            1.

    >>> import torch
    >>> import oddconv.torch
    >>> oddconv.torch.depthwise_conv_transpose2d(torch.ones(1, 4, 3, 3), torch.ones(4, 1, 2, 2), stride=2).shape
    torch.Size([1, 4, 6, 6])
    """
    attributes = {
        "stride": _ints("stride", stride),
        "padding": _ints("padding", padding),
        "output_padding": _ints("output_padding", output_padding),
        "dilation": _ints("dilation", dilation),
    }
    return _TRANSPOSED({"x": x, "weight": weight, "bias": bias}, attributes)
