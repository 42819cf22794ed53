"""Rotated boxes: the area that two share, greedy suppression, and the points inside.

A rectangle is (x, y, dx, dy, heading) and a box (x, y, z, dx, dy, dz, heading): the centre, the whole sides, and the
angle in radians from the x axis to the side `dx`, towards the y axis. One with a side that is not positive, or a number
that is not finite, is empty. Everything is computed in float64, whatever the operands' dtype.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.base.drawing import Draw, Sample
from oddconv.ops.operator import Operand, Operator, Output, Role

RECTANGLE = "x, y, dx, dy, heading"
BOX = "x, y, z, dx, dy, dz, heading"
POINT = "x, y, z"


def rows_of(name: str, shape: Shape, columns: str) -> int:
    if len(shape) != 2 or shape[1] != columns.count(",") + 1:
        raise ValueError(f"{name} must have shape (n, {columns.count(',') + 1}), as ({columns}), got {shape}")
    return shape[0]


@dataclass(frozen=True)
class BoxProblem:
    """The validated sizes of one box operator: `rows` boxes against `columns` boxes or points.

    If `paired`, the result has one value for each row.
    """

    rows: int
    columns: int
    dtype: str
    paired: bool = False
    threshold: float = 0.0
    margin: float = 0.0

    @classmethod
    def of_overlap(cls, a: Shape, b: Shape, *, dtype: str, paired: bool = False) -> "BoxProblem":
        rows, columns = rows_of("a", a, RECTANGLE), rows_of("b", b, RECTANGLE)
        if paired and rows != columns:
            raise ValueError(f"paired=True needs as many rectangles in a as in b, got {rows} and {columns}")
        return cls(rows, columns, dtype, paired=paired)

    @classmethod
    def of_nms(cls, boxes: Shape, *, threshold: float, dtype: str) -> "BoxProblem":
        if not threshold >= 0:
            raise ValueError(f"threshold must be an intersection over union of at least 0, got {threshold}")
        return cls(rows := rows_of("boxes", boxes, RECTANGLE), rows, dtype, paired=True, threshold=threshold)

    @classmethod
    def of_contain(cls, boxes: Shape, points: Shape, *, dtype: str, margin: float = 0.0) -> "BoxProblem":
        return cls(rows_of("boxes", boxes, BOX), rows_of("points", points, POINT), dtype, margin=margin)

    @property
    def out_shape(self) -> Shape:
        return (self.rows,) if self.paired else (self.rows, self.columns)

    @property
    def work(self) -> int:
        return math.prod(self.out_shape) * 32

    @property
    def spec(self) -> str:
        return self.dtype


def is_solid(boxes: Array) -> Array:
    """For each rectangle or box, whether it is not empty."""
    axes = boxes.shape[1] // 2
    return np.asarray(np.isfinite(boxes).all(1) & (boxes[:, axes:-1] > 0).all(1))


def _shared_area(a: Array, b: Array) -> float:
    """Cut the corners of `a`, as complex numbers in the frame of `b`, along each side of `b` in turn."""
    if not is_solid(np.array([a, b])).all():
        return 0.0
    centre = complex(*(a[:2] - b[:2])) * np.exp(-1j * b[4])
    turn = np.exp(1j * (a[4] - b[4]))
    corners = [centre + turn * complex(x * a[2], y * a[3]) / 2 for x, y in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    for limit in (b[2] / 2, b[3] / 2) * 2:
        kept = []
        for start, end in zip(corners, corners[1:] + corners[:1], strict=True):
            if start.real <= limit:
                kept.append(start)
            if (start.real <= limit) != (end.real <= limit):
                kept.append(start + (end - start) * (limit - start.real) / (end.real - start.real))
        corners = [corner * 1j for corner in kept]
    edges = zip(corners, corners[1:] + corners[:1], strict=True)
    return max(float(sum((start.conjugate() * end).imag for start, end in edges)) / 2, 0.0)


def overlap(p: BoxProblem, a: Array, b: Array) -> Array:
    pairs = zip(a, b, strict=True) if p.paired else ((first, second) for first in a for second in b)
    return np.array([_shared_area(*pair) for pair in pairs], float).reshape(p.out_shape)


def suppress(p: BoxProblem, boxes: Array) -> Array:
    """In the order given, keep each rectangle unless its IoU with one that was kept is above the threshold."""

    def clash(a: Array, b: Array) -> bool:
        shared = _shared_area(a, b)
        return bool(shared > 0 and shared > p.threshold * (a[2] * a[3] + b[2] * b[3] - shared))

    kept = np.zeros(p.rows, bool)
    for row, box in enumerate(boxes):
        kept[row] = not any(clash(other, box) for other in boxes[kept])
    return kept


def contain(p: BoxProblem, boxes: Array, points: Array) -> Array:
    """As in OpenPCDet and mmcv, the top and the bottom belong to a box and the sides do not. Those move by `margin`."""
    x, y, z, dx, dy, dz, heading = boxes.T[:, :, None]
    with np.errstate(invalid="ignore"):
        local = ((points[:, 0] - x) + 1j * (points[:, 1] - y)) * np.exp(-1j * heading)
        inside = (abs(local.real) < dx / 2 + p.margin) & (abs(local.imag) < dy / 2 + p.margin)
        return np.asarray(inside & (abs(points[:, 2] - z) <= dz / 2) & is_solid(boxes)[:, None])


def _boxes(draw: Draw, count: int, axes: int, far: float) -> Array:
    """On a coarse grid, so that many are equal, touch, nest or are empty."""
    centres = draw.rng.integers(-6, 7, (count, axes)) / 2 + far
    sides = draw.rng.integers(0, 5, (count, axes))
    headings = draw.rng.choice([0, 0, 0.3, -2.5, draw.rng.uniform(-7, 7)], count)
    boxes = np.column_stack([centres, sides, headings]).astype(draw.dtype)
    boxes[4::9, draw.rng.integers(2 * axes + 1)] = draw.pick(np.nan, np.inf, -1)
    boxes[2::5] = boxes[:1]
    return draw.arranged(boxes)


def _sample_overlap(draw: Draw) -> Sample:
    rows = draw.pick(0, 1, 9, 20)
    paired = draw.pick(False, False, True)
    far = draw.pick(0, 0, 1000)
    columns = rows if paired else draw.pick(0, 1, 11, 35)
    return Sample({"a": _boxes(draw, rows, 2, far), "b": _boxes(draw, columns, 2, far)}, {"paired": paired})


def _sample_nms(draw: Draw) -> Sample:
    boxes = _boxes(draw, draw.pick(0, 1, 9, 40, 40), 2, draw.pick(0, 0, 1000))
    return Sample({"boxes": boxes}, {"threshold": draw.pick(0.001, 0.123, 0.567, 1.5)})


def _sample_contain(draw: Draw) -> Sample:
    points = (draw.rng.integers(-16, 17, (draw.pick(0, 1, 70, 5000), 3)) / 4).astype(draw.dtype)
    points[3::17, 0] = draw.pick(np.nan, np.inf, 1)
    operands = {"boxes": _boxes(draw, draw.pick(0, 1, 12), 3, 0), "points": draw.arranged(points)}
    return Sample(dict(operands), {"margin": draw.pick(0.0, 0.01)})


def _several(sample: Sample) -> bool:
    return all(len(x) > 1 for x in sample.operands.values() if x is not None)


def _usual(sample: Callable[[Draw], Sample]) -> Callable[[Draw, int], Iterator[Sample]]:
    return lambda draw, width: filter(_several, (sample(draw) for _ in range(8)))


OVERLAP = Operator(
    name="boxes_overlap",
    kernels="overlap",
    operands=(Operand("a", Role.CONSTANT), Operand("b", Role.CONSTANT)),
    attributes={"paired": "bool"},
    describe=BoxProblem.of_overlap,
    reference=overlap,
    sample=_sample_overlap,
    usual=_usual(_sample_overlap),
)
NMS = Operator(
    name="boxes_nms",
    kernels="nms",
    reads_device=True,
    operands=(Operand("boxes", Role.CONSTANT),),
    attributes={"threshold": "float"},
    outputs=(Output("kept", dtype="bool"),),
    describe=BoxProblem.of_nms,
    reference=suppress,
    sample=_sample_nms,
    usual=_usual(_sample_nms),
)
CONTAIN = Operator(
    name="boxes_contain",
    kernels="contain",
    operands=(Operand("boxes", Role.CONSTANT), Operand("points", Role.CONSTANT)),
    attributes={"margin": "float"},
    outputs=(Output("inside", dtype="bool"),),
    describe=BoxProblem.of_contain,
    reference=contain,
    sample=_sample_contain,
    usual=_usual(_sample_contain),
)
