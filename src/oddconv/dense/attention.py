"""Multi-scale deformable attention, as in Deformable DETR."""

from collections.abc import Iterable
from typing import NamedTuple

from numpy.typing import ArrayLike

from oddconv.base.checks import Array
from oddconv.kernels.arrays import Differentiable, arrays
from oddconv.ops.attention import ATTENTION

_attention = Differentiable(ATTENTION)


class AttentionGrads(NamedTuple):
    """A gradient for each input; None where it was not asked for."""

    value: Array | None = None
    locations: Array | None = None
    weights: Array | None = None


def deform_attention(value: ArrayLike, shapes: ArrayLike, locations: ArrayLike, weights: ArrayLike) -> Array:
    """Multi-scale deformable attention: for each query and head, a weighted sum of bilinear samples.

    Args:
        value: The pixels of all levels end to end, [N, sum(H * W), heads, D].
        shapes: Each level's (H, W), [levels, 2].
        locations: Where to sample, [N, Q, heads, levels, points, 2], as (x, y) with 0 and 1 at a level's edges.
        weights: Each sample's weight, [N, Q, heads, levels, points].

    Returns:
        [N, Q, heads * D].

    >>> import numpy as np
    >>> import oddconv
    >>> value = np.arange(16, dtype="float32").reshape(1, 4, 1, 4)  # one level of 2 x 2 pixels
    >>> centre = np.full((1, 1, 1, 1, 1, 2), 0.5, "float32")
    >>> weights = np.ones((1, 1, 1, 1, 1), "float32")
    >>> oddconv.deform_attention(value, [[2, 2]], centre, weights).tolist()
    [[[6.0, 7.0, 8.0, 9.0]]]
    """
    return _attention(arrays(value=value, shapes=shapes, locations=locations, weights=weights), {})


def deform_attention_grad(
    grad: ArrayLike,
    value: ArrayLike,
    shapes: ArrayLike,
    locations: ArrayLike,
    weights: ArrayLike,
    *,
    wrt: str | Iterable[str] | None = None,
) -> AttentionGrads:
    """The gradients of `deform_attention`'s inputs, given `grad` [N, Q, heads * D], that of its result.

    The other arguments are the forward call's, and each gradient has its input's shape. `wrt` names the inputs whose
    gradients are wanted, by default all; the others are None.

    >>> import numpy as np
    >>> import oddconv
    >>> value = np.arange(16, dtype="float32").reshape(1, 4, 1, 4)  # one level of 2 x 2 pixels
    >>> centre = np.full((1, 1, 1, 1, 1, 2), 0.5, "float32")
    >>> weights = np.ones((1, 1, 1, 1, 1), "float32")
    >>> oddconv.deform_attention_grad(np.ones((1, 1, 4), "float32"), value, [[2, 2]], centre, weights).weights.item()
    30.0
    """
    operands = arrays(value=value, shapes=shapes, locations=locations, weights=weights)
    return AttentionGrads(**_attention.backward(grad, operands, {}, wrt))
