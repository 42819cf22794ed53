"""Depthwise transposed convolution by PyTorch's own, unpadded, since that pads both ends alike."""

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from oddconv.kernels.gpu.common.epilogue import finish
from oddconv.kernels.gpu.tensors import dense_image, stored_dtype, summed_dtype
from oddconv.ops.transposed import TransposedProblem


def _margins(p: TransposedProblem, sign: int) -> list[int]:
    """What the unpadded result has beyond the output on each side, in the order that `pad` takes."""
    (top, left), (bottom, right), (below, beside) = p.window.pad_begin, p.window.pad_end, p.output_padding
    return [sign * margin for margin in (left, right - beside, top, bottom - below)]


def _repadded(image: Tensor, margins: list[int]) -> Tensor:
    """Grow first and crop after: one side may crop more than there is before the other has grown."""
    grown = torch.constant_pad_nd(image, [max(margin, 0) for margin in margins])
    return torch.constant_pad_nd(grown, [min(margin, 0) for margin in margins])


def forward(
    p: TransposedProblem, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    w, dtype = p.window, summed_dtype(p)
    full = torch.conv_transpose2d(x.to(dtype), weight.to(dtype), None, w.stride, 0, 0, p.channels, w.dilation)
    out = finish(_repadded(full, _margins(p, -1)), bias, residual, p.relu)
    return dense_image(out, p.channels_last, stored_dtype(p))


def backward(
    p: TransposedProblem, grad: Tensor, x: Tensor, weight: Tensor, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    """The adjoint is an ordinary strided convolution, in which x plays the output's gradient."""
    w, dtype, grads = p.window, summed_dtype(p), {}
    full = _repadded(grad.to(dtype), _margins(p, 1))
    if "x" in wrt:
        x_grad = torch.conv2d(full, weight.to(dtype), None, w.stride, 0, w.dilation, p.channels)
        grads["x"] = dense_image(x_grad, p.channels_last, stored_dtype(p))
    if "weight" in wrt:
        grads["weight"] = conv2d_weight(full, weight.shape, x.to(dtype), w.stride, 0, w.dilation, p.channels)
    if "bias" in wrt:
        grads["bias"] = grad.sum((0, 2, 3), dtype=dtype)
    return grads
