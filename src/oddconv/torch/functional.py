"""The operators on dense tensors. Channels-last input gives channels-last output."""

import operator
from typing import Any

import torch
from torch import Tensor

from oddconv.kernels import keys
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.checks import Ints, integers
from oddconv.ops.deform import DeformProblem
from oddconv.ops.transposed import TransposedProblem
from oddconv.torch import export
from oddconv.torch.library import Operator

_DEFORM = Operator(
    "deform_conv",
    "Tensor x, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask",
    "int[] stride, int[] padding, int[] dilation",
    DeformProblem.of,
    (keys.DEFORM, keys.DEFORM_GRAD),
    lowers=False,
)
_AGGREGATE = Operator(
    "deform_aggregate2d",
    "Tensor x, Tensor offset, Tensor mask",
    "int[] kernel_size, int[] stride, int[] padding, int[] dilation, float offset_scale, bool remove_center",
    AggregateProblem.of,
    (keys.AGGREGATE, keys.AGGREGATE_GRAD),
    lowers=False,
)
_TRANSPOSED = Operator(
    "depthwise_conv_transpose2d",
    "Tensor x, Tensor weight, Tensor? bias",
    "int[] stride, int[] padding, int[] output_padding, int[] dilation",
    TransposedProblem.of,
    (keys.TRANSPOSED, keys.TRANSPOSED_GRAD),
    lowers=True,
)


def _ints(name: str, value: Any) -> tuple[int, ...]:
    """`integers`, in a form that Dynamo can trace."""
    if isinstance(value, int):
        return (operator.index(value),)
    if torch.compiler.is_compiling():
        return tuple([operator.index(item) for item in value])
    return integers(name, value)


def _deform(rank: int, *operands: Any, stride: Ints, padding: Ints, dilation: Ints) -> Tensor:
    if isinstance(operands[0], Tensor) and operands[0].dim() != rank + 2:
        raise ValueError(f"input must have shape (N, C, {', '.join('DHW'[-rank:])}), got {tuple(operands[0].shape)}")
    args = (*operands, _ints("stride", stride), _ints("padding", padding), _ints("dilation", dilation))
    return export.deform_conv(_DEFORM.problem(args, traced=True), *operands) if export.active() else _DEFORM(*args)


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
    return _deform(2, input, offset, weight, bias, mask, stride=stride, padding=padding, dilation=dilation)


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
    return _deform(1, input, offset, weight, bias, mask, stride=stride, padding=padding, dilation=dilation)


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
    return _deform(3, input, offset, weight, bias, mask, stride=stride, padding=padding, dilation=dilation)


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
    window = _ints("stride", stride), _ints("padding", padding), _ints("dilation", dilation)
    args = (x, offset, mask, _ints("kernel_size", kernel_size), *window, float(offset_scale), bool(remove_center))
    if export.active():
        return export.deform_aggregate(_AGGREGATE.problem(args, traced=True), x, offset, mask)
    return _AGGREGATE(*args)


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
    pads = _ints("padding", padding), _ints("output_padding", output_padding)
    args = (x, weight, bias, _ints("stride", stride), *pads, _ints("dilation", dilation))
    if export.active():
        return export.conv_transpose(_TRANSPOSED.problem(args, traced=True), x, weight, bias)
    return _TRANSPOSED(*args)
