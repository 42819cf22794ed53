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
    """For each query and head, the weighted sum of bilinear samples from every level: [N, Q, heads * D].

    `value` is [N, sum(H * W), heads, D], and `shapes` [levels, 2] as (H, W). `locations` is
    [N, Q, heads, levels, points, 2], as (x, y) with 0 and 1 at a level's edges, and `weights` has one for each.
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
    """The gradients of `deform_attention`'s inputs, given that of its result. `wrt` names those wanted."""
    operands = arrays(value=value, shapes=shapes, locations=locations, weights=weights)
    return AttentionGrads(**_attention.backward(grad, operands, {}, wrt))
