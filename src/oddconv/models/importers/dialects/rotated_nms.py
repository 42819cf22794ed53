"""mmdeploy's nodes for non-maximum suppression of rotated rectangles, each (x, y, width, height, radians).

Standard nodes sort each class's candidates into a list for `RotatedNMS`. They are valid in every opset from 11, where a
0 in `Reshape`'s shape is no length, so an empty tensor is only ever flattened or reshaped with -1.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.importers.dialects.fields import Fields, inputs
from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.common import FLOAT, INT32, INT64
from oddconv.models.onnx_tools.assertions import require_all
from oddconv.models.onnx_tools.builder import Builder

_LOWEST = np.float32(-np.inf)
_NO_AREA = 1e-14  # to the TensorRT plug-in


class _Ranked(NamedTuple):
    """Each list's candidates by falling score, [lists, longest]. Shorter lists are padded."""

    scores: ir.Value
    columns: ir.Value
    present: ir.Value  # false for the padding


def _ranked(b: Builder, scores: ir.Value, passing: ir.Value, most: int = 0) -> _Ranked:
    """The best `most` of the `passing` ones of `scores` [lists, n], or all of them. None may be NaN or -inf."""
    counts = b.Reshape(b.CumSum(b.Cast(passing, to=INT64), 1), [-1])
    longest = b.ReduceMax(b.Concat(counts, [0], axis=0))
    if most > 0:
        longest = b.ReduceMin(b.Concat(longest, [most], axis=0))
    best, columns = b.node("TopK", [b.Where(passing, scores, _LOWEST), longest], {"axis": 1}, outputs=2)
    return _Ranked(best, columns, b.Greater(best, _LOWEST))


def _survivors(b: Builder, boxes: ir.Value, iou_threshold: float) -> ir.Value:
    """The threshold is read as the decimal that was written: in float32, an IoU of just 0.7 is not above 0.7."""
    return b.ours(schema.ROTATED_NMS, boxes, np.float64(str(np.float32(iou_threshold))))[0]


def _number(fields: Fields, name: str) -> float:
    value = fields.get(name)
    if not isinstance(value, int | float):
        raise ValueError(f"{name} must be a number, got {value!r}")
    return float(value)


def _column(b: Builder, values: ir.Value) -> ir.Value:
    return b.Reshape(values, [-1, 1])


def nms_rotated(b: Builder, node: ir.Node) -> ir.Value:
    """`NMSRotated`: boxes [N, n, 5] and scores [N, classes, n] -> int64 [kept, 3], each row (image, class, box).

    The rows run by image, by class and then by falling score.
    """
    boxes, scores = (b.Cast(value, to=FLOAT) for value in inputs(node, "boxes", "scores"))
    fields = Fields(node)
    images, classes, count = (b.Gather(b.Shape(scores), axis) for axis in range(3))
    fit = b.Equal(b.Gather(b.Shape(boxes), [0, 1]), b.Gather(b.Shape(scores), [0, 2]))
    count = require_all(b, count, fit, "boxes must be [N, n, 5] for scores [N, classes, n]")
    scores = b.Flatten(scores, axis=2)
    ranked = _ranked(b, scores, b.Greater(scores, np.float32(_number(fields, "score_threshold"))))
    starts = b.Mul(b.Div(b.Range(0, b.Mul(images, classes), 1), classes), count)
    rows = common.number_or_missing(b, b.Add(ranked.columns, _column(b, starts)), [ranked.present])
    lists = common.take_rows(b, b.Flatten(boxes, axis=2), rows)
    kept = b.And(_survivors(b, lists, _number(fields, "iou_threshold")), ranked.present)
    owners = _column(b, b.Gather(b.NonZero(kept), 0))
    picks = b.Compress(b.Reshape(ranked.columns, [-1]), b.Reshape(kept, [-1]), axis=0)
    return b.Concat(b.Div(owners, classes), b.Mod(owners, classes), _column(b, picks), axis=1)


def batched_rotated_nms(b: Builder, node: ir.Node) -> tuple[ir.Value, ir.Value]:
    """`TRTBatchedRotatedNMS`: boxes [N, n, 1 or classes, 5] and scores [N, n, classes] -> detections and labels.

    Detections [N, keep_topk, 6] are the best boxes, each with its score. Labels are int32 [N, keep_topk]. Rows that are
    left over hold zeros and the label -1.
    """
    given_boxes, given_scores = inputs(node, "boxes", "scores")
    fields = Fields(node)
    fields.only("clip_boxes", 0)
    fields.without_effect("is_normalized")
    classes = fields.integer("num_classes")
    wanted = fields.integer("keep_topk")
    floor = _number(fields, "score_threshold")
    threshold = _number(fields, "iou_threshold")
    if classes < 1 or wanted < 1:
        raise ValueError(f"num_classes and keep_topk must be at least 1, got {classes} and {wanted}")
    if not floor >= 0:  # the plug-in sorts its padding as a score of 0
        raise ValueError(f"score_threshold must be at least 0, got {floor}")
    boxes = b.Cast(given_boxes, to=FLOAT)
    scores = b.Cast(given_scores, to=FLOAT)
    images, count, layers = (b.Gather(b.Shape(boxes), axis) for axis in range(3))
    fit = b.Equal(b.Shape(scores), b.Concat(b.Gather(b.Shape(boxes), [0, 1]), [classes], axis=0))
    fit = b.And(fit, b.Or(b.Equal(layers, 1), b.Equal(layers, classes)))
    images = require_all(b, images, fit, "boxes must be [N, n, 1 or num_classes, 5] for scores [N, n, num_classes]")
    numbers = _column(b, b.Range(0, b.Mul(images, classes), 1))
    labels = b.Mod(numbers, classes)
    scores = b.Flatten(b.Transpose(scores, perm=[0, 2, 1]), axis=2)
    foreground = b.Not(b.Equal(labels, fields.integer("background_label_id")))
    ranked = _ranked(b, scores, b.And(b.Greater(scores, np.float32(floor)), foreground), fields.integer("topk"))
    places = b.Add(b.Mul(b.Div(numbers, classes), count), ranked.columns)
    rows = common.number_or_missing(b, b.Add(b.Mul(places, layers), b.Mod(labels, layers)), [ranked.present])
    boxes = b.Flatten(boxes, axis=3)
    lists = common.take_rows(b, boxes, rows)
    kept = b.And(_survivors(b, lists, threshold), ranked.present)
    if threshold < 1:
        kept = b.And(kept, _despite_empty_boxes(b, lists))

    def by_image(values: ir.Value, padding: np.generic) -> ir.Value:
        """[N, classes * (longest + wanted)]: the kept ones' values, and `padding` elsewhere."""
        padded = b.Pad(b.Where(kept, values, padding), [0, 0, 0, wanted], padding)
        return b.Reshape(padded, b.Concat([-1], b.Mul(b.Gather(b.Shape(padded), [1]), classes), axis=0))

    best, order = b.node("TopK", [by_image(ranked.scores, np.float32(0)), [wanted]], {"axis": 1}, outputs=2)
    rows, labels = (b.GatherElements(by_image(part, np.int64(-1)), order, axis=1) for part in (rows, labels))
    detections = b.Concat(common.take_rows(b, boxes, rows), b.Reshape(best, [-1, wanted, 1]), axis=2)
    return b.CastLike(detections, given_boxes), b.Cast(labels, to=INT32)


def _despite_empty_boxes(b: Builder, lists: ir.Value) -> ir.Value:
    """The plug-in gives a box without area an IoU of 1. So it is dropped or, if first in its list, drops the rest."""
    solid = b.Not(b.Less(b.Mul(b.Gather(lists, 2, axis=2), b.Gather(lists, 3, axis=2)), _NO_AREA))
    is_first = b.Equal(b.Range(0, b.Gather(b.Shape(solid), 1), 1), 0)
    return b.Or(is_first, b.And(solid, b.Slice(solid, [0], [1], [1])))
