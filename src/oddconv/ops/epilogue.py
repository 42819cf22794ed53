"""Reference for what a convolution may do to its sums before storing them."""

import numpy as np

from oddconv.ops.checks import Array


def finish(out: Array, bias: Array | None, residual: Array | None = None, relu: bool = False) -> Array:
    """Add the bias along axis 1, then the residual, then apply ReLU."""
    if bias is not None:
        out = out + bias.reshape(-1, *(1,) * (out.ndim - 2))
    if residual is not None:
        out = out + residual
    return np.maximum(out, 0) if relu else out
