"""torchvision's deformable convolution on our kernels, with errors that its callers can catch."""

from typing import Protocol

from torch import Tensor

from oddconv.base.checks import Ints
from oddconv.torch import functional


class Deformable(Protocol):
    """What we read of a `torchvision.ops.DeformConv2d`."""

    weight: Tensor
    bias: Tensor | None
    stride: Ints
    padding: Ints
    dilation: Ints


class SizeError(ValueError, RuntimeError):
    """Operands that do not fit each other: oddconv's callers catch `ValueError`, and torchvision's `RuntimeError`."""


class DtypeError(TypeError, RuntimeError):
    """Operands whose dtypes do not fit, as an error that the callers of both libraries catch."""


def _wrong_channels(offset: Tensor, weight: Tensor, mask: Tensor | None) -> str | None:
    """torchvision's message for an offset or a mask with the wrong channels, or None.

    Its callers know these two mistakes by their text, and it reports them before any mistake of dtype.
    """
    if not all(isinstance(x, Tensor) and x.dim() == 4 for x in (offset, weight)):
        return None
    channels = 2 * weight.shape[2] * weight.shape[3]
    if offset.shape[1] < channels:
        return f"the shape of the offset, {tuple(offset.shape)}, is not valid: each group needs {channels} channels"
    if isinstance(mask, Tensor) and mask.shape[1:2] != (offset.shape[1] // 2,):
        return f"mask.shape[1] is not valid: it must be half of offset's {offset.shape[1]}, got {tuple(mask.shape)}"
    return None


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    mask: Tensor | None,
) -> Tensor:
    """`torchvision.ops.deform_conv2d`."""
    try:
        return functional.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
    except (ValueError, TypeError) as error:
        if message := _wrong_channels(offset, weight, mask):
            raise SizeError(message) from error
        raise (SizeError if isinstance(error, ValueError) else DtypeError)(str(error)) from error


def forward(layer: Deformable, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
    """`forward` of `torchvision.ops.DeformConv2d`."""
    return deform_conv2d(input, offset, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, mask)
