"""Rotated boxes, on arrays. `oddconv.torch.boxes` has the same on tensors.

A rectangle is (x, y, dx, dy, heading) and a box (x, y, z, dx, dy, dz, heading): the centre, the whole sides, and the
angle in radians from the x axis towards the y axis. One with a side that is not positive, or a number that is not
finite, is empty.
"""

from numpy.typing import ArrayLike

from oddconv.base.checks import Array, expect_shape
from oddconv.dispatch.caller import Caller
from oddconv.kernels.arrays import real, real_floats
from oddconv.ops.boxes import CONTAIN, NMS, OVERLAP, RECTANGLE, rows_of

__all__ = ["contain", "nms", "overlap"]

_overlap = Caller(OVERLAP)
_nms = Caller(NMS)
_contain = Caller(CONTAIN)


def overlap(a: ArrayLike, b: ArrayLike, *, paired: bool = False) -> Array:
    """The intersection areas of rotated rectangles, each (x, y, dx, dy, heading in radians).

    Args:
        a: Rectangles, [n, 5].
        b: Rectangles, [m, 5].
        paired: Whether to compare row i of `a` with row i of `b` only. Then m must equal n.

    Returns:
        Areas, [n, m], or [n] if `paired`.

    >>> import oddconv
    >>> oddconv.boxes.overlap([[0, 0, 2, 2, 0]], [[1, 0, 2, 2, 0], [9, 9, 2, 2, 0]]).tolist()
    [[2.0, 0.0]]
    """
    return _overlap(real_floats(a=a, b=b), {"paired": bool(paired)})


def nms(boxes: ArrayLike, scores: ArrayLike, threshold: float) -> Array:
    """Non-maximum suppression of rotated rectangles.

    Args:
        boxes: Rectangles (x, y, dx, dy, heading in radians), [n, 5].
        scores: [n]. Equal scores keep their order, and NaN comes last.
        threshold: A rectangle is dropped if its intersection over union with a kept one is above this.

    Returns:
        The indices of the kept rows, by falling score.

    >>> import oddconv
    >>> boxes = [[0, 0, 2, 2, 0], [0.1, 0, 2, 2, 0], [9, 9, 2, 2, 0]]
    >>> oddconv.boxes.nms(boxes, [0.8, 0.9, 0.7], threshold=0.5).tolist()
    [1, 2]
    """
    boxes = real_floats(boxes=boxes)["boxes"]
    scores = real("scores", scores)
    expect_shape("scores", scores.shape, (rows_of("boxes", boxes.shape, RECTANGLE),), "one for each box")
    order = (-scores if scores.dtype.kind == "f" else ~scores).argsort(kind="stable")
    kept: Array = order[_nms({"boxes": boxes[order]}, {"threshold": float(threshold)})]
    return kept


def contain(boxes: ArrayLike, points: ArrayLike) -> Array:
    """Which points lie in which rotated boxes. A box's top and bottom belong to it, and its sides do not.

    Args:
        boxes: Boxes (x, y, z, dx, dy, dz, heading in radians) about their centres, [n, 7].
        points: Points (x, y, z), [m, 3].

    Returns:
        Booleans, [n, m].

    >>> import oddconv
    >>> oddconv.boxes.contain([[0, 0, 0, 2, 2, 2, 0]], [[0.5, 0, 0], [3, 0, 0]]).tolist()
    [[True, False]]
    """
    return _contain(real_floats(boxes=boxes, points=points), {"margin": 0.0})
