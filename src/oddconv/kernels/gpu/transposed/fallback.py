"""Depthwise transposed convolution by `torch.conv_transpose2d`.

x [N, C, H, W] and weight [C, multiplier, kh, kw] -> out [N, C * multiplier, oH, oW], in the memory order of x. PyTorch
pads both ends of an axis alike, so it runs with no padding and the result is cropped.
"""

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from oddconv.kernels.gpu.tensors import dense_image, finished, stored_dtype, summed_dtype
from oddconv.ops.transposed import TransposedProblem


def _margins(p: TransposedProblem, sign: int) -> list[int]:
    """What the unpadded result has beyond the output on each side, in the order that `pad` takes."""
    top, left = p.window.pad_begin
    bottom, right = p.window.pad_end
    below, beside = p.output_padding
    return [sign * margin for margin in (left, right - beside, top, bottom - below)]


def _repadded(image: Tensor, margins: list[int]) -> Tensor:
    """Pad by the positive margins, then crop by the negative ones, which may exceed the unpadded size."""
    grown = torch.constant_pad_nd(image, [max(margin, 0) for margin in margins])
    return torch.constant_pad_nd(grown, [min(margin, 0) for margin in margins])


def forward(p: TransposedProblem, x: Tensor, weight: Tensor, **epilogue: Tensor | None) -> Tensor:
    w = p.window
    dtype = summed_dtype(p)
    full = torch.conv_transpose2d(x.to(dtype), weight.to(dtype), None, w.stride, 0, 0, p.channels, w.dilation)
    out = finished(_repadded(full, _margins(p, -1)), p.relu, p.eps, epilogue)
    return dense_image(out, p.channels_last, stored_dtype(p))


def backward(
    p: TransposedProblem, grad: Tensor, x: Tensor, weight: Tensor, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    """The gradients in `wrt`. The adjoint is an ordinary strided convolution, whose output has the shape of x."""
    w = p.window
    dtype = summed_dtype(p)
    grads = {}
    full = _repadded(grad.to(dtype), _margins(p, 1))
    if "x" in wrt:
        x_grad = torch.conv2d(full, weight.to(dtype), None, w.stride, 0, w.dilation, p.channels)
        grads["x"] = dense_image(x_grad, p.channels_last, stored_dtype(p))
    if "weight" in wrt:
        grads["weight"] = conv2d_weight(full, weight.shape, x.to(dtype), w.stride, 0, w.dilation, p.channels)
    if "bias" in wrt:
        grads["bias"] = grad.sum((0, 2, 3), dtype=dtype)
    return grads
