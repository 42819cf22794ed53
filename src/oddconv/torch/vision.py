"""torchvision's deformable convolution on our kernels, with errors that its callers can catch."""

from torch import Tensor

from oddconv.ops.checks import Ints
from oddconv.torch import functional
from oddconv.torch.foreign import Deformable


class SizeError(ValueError, RuntimeError):
    """Operands that do not fit each other: oddconv's callers catch `ValueError`, and torchvision's `RuntimeError`."""


class DtypeError(TypeError, RuntimeError):
    """The same for their dtypes."""


def _in_torchvisions_words(offset: Tensor, weight: Tensor, mask: Tensor | None) -> str:
    """The start of a message, for the two mistakes that torchvision's callers know by their text."""
    if offset.dim() != 4 or weight.dim() != 4:
        return ""
    if offset.shape[1] < 2 * weight.shape[2] * weight.shape[3]:
        return "the shape of the offset is not valid: "
    if mask is not None and mask.shape[1:2] != (offset.shape[1] // 2,):
        return "mask.shape[1] is not valid: "
    return ""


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
    try:
        return functional.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
    except ValueError as error:
        raise SizeError(_in_torchvisions_words(offset, weight, mask) + str(error)) from error
    except TypeError as error:
        raise DtypeError(str(error)) from error


def forward(layer: Deformable, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
    """That of `torchvision.ops.DeformConv2d`."""
    return deform_conv2d(input, offset, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, mask)
