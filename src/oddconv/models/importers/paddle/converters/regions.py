"""Helpers for the ops on lists of boxes. The boxes are grouped by image, and a vector has each image's count."""

import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.values import TypedBuilder


def owners(b: TypedBuilder, counts: ir.Value, rows: ir.Value) -> ir.Value:
    """The image of each of the first `rows` boxes."""
    passed = b.GreaterOrEqual(b.Unsqueeze(b.positions(rows), [1]), b.CumSum(b.Reshape(counts, [-1]), 0))
    return b.ReduceSum(b.cast(passed, DataType.INT64), [1], keepdims=0)


def tally(b: TypedBuilder, images: ir.Value, like: ir.Value) -> ir.Value:
    """How often each image occurs in `images`, as int32 counts of the same length as `like`."""
    matches = b.Equal(b.Unsqueeze(b.positions(b.Size(like)), [1]), images)
    return b.ReduceSum(b.cast(matches, DataType.INT32), [1], keepdims=0)


def best(b: TypedBuilder, scores: ir.Value, most: int) -> ir.Value:
    """The positions of the best scores, best first. A negative `most` sets no limit."""
    count = b.Size(scores)
    return b.top(scores, count if most < 0 else b.Min(count, most))[1]


def ascending(b: TypedBuilder, vector: ir.Value) -> ir.Value:
    """The positions that sort a vector. Equal values keep their order."""
    return b.top(vector, b.Size(vector), largest=False)[1]


def append(b: TypedBuilder, state: list[ir.Value], parts: list[ir.Value]) -> list[ir.Value]:
    """Concatenate each of `parts` onto the matching tensor of a loop's state."""
    return [b.Concat(so_far, part, axis=0) for so_far, part in zip(state, parts, strict=True)]


def halves(b: TypedBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The first two and the last two of four columns: a box's corners, or the deltas of its centre and its size."""
    first, second = b.node("Split", [x, [2, 2]], {"axis": -1}, outputs=2)
    return first, second


def area(b: TypedBuilder, sides: ir.Value, pixel: ir.Value) -> ir.Value:
    """The areas of boxes with `sides` [n, 2], each side longer by `pixel`. An inverted box has the area 0."""
    zero = b.like(0, sides)
    lengths = b.Where(b.Less(sides, zero), zero, b.Add(sides, pixel))
    return b.Mul(b.Gather(lengths, 0, axis=1), b.Gather(lengths, 1, axis=1))
