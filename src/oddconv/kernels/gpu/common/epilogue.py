"""What a convolution may do to its sums before storing them."""

from torch import Tensor

from oddconv.kernels.gpu.tensors import Norm


def finish(
    sums: Tensor, bias: Tensor | None, residual: Tensor | None = None, relu: bool = False, norm: Norm | None = None
) -> Tensor:
    """In place: add the bias along axis 1, normalise, add the residual, then apply ReLU."""
    by_channel = sums.movedim(1, -1)
    if bias is not None:
        by_channel += bias
    if norm is not None:
        mean, variance, scale, shift, eps = norm
        by_channel -= mean
        by_channel *= (variance.to(sums.dtype) + eps).rsqrt() * (1 if scale is None else scale)
        by_channel += 0 if shift is None else shift
    if residual is not None:
        sums += residual
    return sums.relu_() if relu else sums
