"""Rotated boxes, on arrays. `oddconv.torch.boxes` has the same on tensors.

A rectangle is (x, y, dx, dy, heading) and a box (x, y, z, dx, dy, dz, heading): the centre, the whole sides, and the
angle in radians from the x axis towards the y axis. One with a side that is not positive, or a number that is not
finite, is empty.
"""

import numpy as np
from numpy.typing import ArrayLike

import oddconv.kernels  # noqa: F401 (which lists the kernels)
from oddconv.base.checks import Array, expect_shape
from oddconv.dispatch.caller import Caller
from oddconv.ops.boxes import CONTAIN, NMS, OVERLAP, RECTANGLE, rows_of

__all__ = ["contain", "nms", "overlap"]

_overlap, _nms, _contain = Caller(OVERLAP), Caller(NMS), Caller(CONTAIN)


def _real(name: str, operand: ArrayLike) -> Array:
    array = np.asarray(operand)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    return array


def _floats(**operands: ArrayLike) -> dict[str, Array]:
    """In one dtype. Integers count as float64, and float16 as float32, since areas outgrow it."""
    arrays = {name: _real(name, x) for name, x in operands.items()}
    dtype = np.result_type(np.float32, *(x.dtype if x.dtype.kind == "f" else np.float64 for x in arrays.values()))
    return {name: x.astype(dtype, copy=False) for name, x in arrays.items()}


def overlap(a: ArrayLike, b: ArrayLike, *, paired: bool = False) -> Array:
    """The area that each rectangle of `a` [n, 5] shares with each of `b` [m, 5]: [n, m], or row by row [n]."""
    areas: Array = _overlap(_floats(a=a, b=b), {"paired": bool(paired)})
    return areas


def nms(boxes: ArrayLike, scores: ArrayLike, threshold: float) -> Array:
    """The rows of `boxes` [n, 5] that are kept, by falling score, with ties in their order and NaN last.

    A rectangle is dropped if its intersection over union with one that was kept is above `threshold`.
    """
    boxes = _floats(boxes=boxes)["boxes"]
    scores = _real("scores", scores)
    expect_shape("scores", scores.shape, (rows_of("boxes", boxes.shape, RECTANGLE),), "one for each box")
    order = (-scores if scores.dtype.kind == "f" else ~scores).argsort(kind="stable")
    kept: Array = order[_nms({"boxes": boxes[order]}, {"threshold": float(threshold)})]
    return kept


def contain(boxes: ArrayLike, points: ArrayLike) -> Array:
    """Whether each of `boxes` [n, 7] holds each of `points` [m, 3]: bool [n, m].

    A box's top and bottom belong to it, and its sides do not.
    """
    inside: Array = _contain(_floats(boxes=boxes, points=points), {"margin": 0.0})
    return inside
