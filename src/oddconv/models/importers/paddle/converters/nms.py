"""Matrix and multiclass non-maximum suppression, in standard ONNX.

Both loop over the images, and over each class that has a box above the score threshold. Within a class
they work on the matrix of overlaps between its candidates. ONNX's own NonMaxSuppression is not used: it has
no adaptive threshold, and measures boxes that are inverted, empty or under a pixel apart differently. `quadrilaterals`
has the boxes of eight numbers.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters import quadrilaterals, regions
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import SMALL, TypedBuilder, dims_of, dtype_of, typed
from oddconv.models.onnx_tools.builder import Builder

# Takes a class's boxes and its scores, best first. Gives whether each box stays, and the new scores.
Suppress = Callable[[TypedBuilder, ir.Value, ir.Value], tuple[ir.Value, ir.Value]]


@converts("matrix_nms", "BBoxes Scores", "Out Index RoisNum")
def matrix_nms(op: OpCall) -> tuple[ir.Value, ...]:
    """`matrix_nms`, as in SOLOv2: decay each score by its IoU with better boxes, then apply a threshold.

    A better box's effect is discounted by its own largest IoU with a still better one.
    """
    gaussian = op.flag("use_gaussian")
    sigma = op.number("gaussian_sigma", default=2)
    floor = op.number("post_threshold", default=0)
    normalized = op.flag("normalized", default=True)
    _box_width(op, 4)

    def decay(b: TypedBuilder, boxes: ir.Value, scores: ir.Value) -> tuple[ir.Value, ir.Value]:
        overlaps = _overlaps(b, boxes, normalized)
        zero = b.like(0, scores)
        one = b.like(1, scores)
        overlaps = b.Where(b.Greater(overlaps, zero), overlaps, zero)
        suffered = b.Unsqueeze(b.ReduceMax(overlaps, [0], keepdims=0), [1])
        if gaussian:
            squares = b.Sub(b.Mul(suffered, suffered), b.Mul(overlaps, overlaps))
            factors = b.Exp(b.Mul(squares, b.like(sigma, scores)))
        else:
            factors = b.Div(b.Sub(one, overlaps), b.Sub(one, suffered))
        scores = b.Mul(scores, b.ReduceMin(b.Where(b.Less(factors, one), factors, one), [0], keepdims=0))
        return b.Greater(scores, b.like(floor, scores)), scores

    return _detections(op, decay, by_class=False)


@converts("multiclass_nms3", "BBoxes Scores RoisNum", "Out Index NmsRoisNum")
def multiclass_nms(op: OpCall) -> tuple[ir.Value, ...]:
    """`multiclass_nms3`: greedy NMS in each class. A box is kept unless a better kept box overlaps it too much.

    For upright boxes that rule is applied to all at once until nothing changes. Each round settles at least one more
    box, and a few rounds usually settle all.
    """
    limits = overlap_limits(op.number("nms_threshold"), op.number("nms_eta", default=1))
    normalized = op.flag("normalized", default=True)  # which Paddle does not apply to quadrilaterals
    # Paddle reads only four numbers of a box that belongs to one class.
    width = _box_width(op, 4, 8) if len(dims_of(op.tensor("Scores"))) == 3 else _box_width(op, 4)

    def of_quadrilaterals(b: TypedBuilder, boxes: ir.Value, scores: ir.Value) -> tuple[ir.Value, ir.Value]:
        stays = quadrilaterals.suppress(Builder(b.graph), boxes, dtype_of(scores), limits)
        return typed(stays, DataType.BOOL), scores

    def greedy(b: TypedBuilder, boxes: ir.Value, scores: ir.Value) -> tuple[ir.Value, ir.Value]:
        overlaps = _overlaps(b, boxes, normalized)
        overlaps = b.Where(b.IsNaN(overlaps), b.like(2, scores), overlaps)  # two empty boxes, which Paddle merges

        def settle(b: TypedBuilder, _: ir.Value, state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
            (stays,) = state
            worst = b.ReduceMax(b.Mul(overlaps, b.Unsqueeze(stays, [1])), [0], keepdims=0)
            ahead = b.cast(b.CumSum(stays, 0, exclusive=1), DataType.INT64)
            limit = b.Gather(b.like(limits, scores), b.Min(ahead, len(limits) - 1))
            now = b.cast(b.LessOrEqual(worst, limit), dtype_of(scores))
            return b.Greater(b.ReduceMax(b.Abs(b.Sub(now, stays)), keepdims=0), b.like(0, scores)), [now]

        (stays,) = b.loop(None, None, [b.Expand(b.like(1, scores), b.Shape(scores))], settle)
        return b.cast(stays, DataType.BOOL), scores

    return _detections(op, greedy if width == 4 else of_quadrilaterals, by_class=True)


def _box_width(op: OpCall, *supported: int) -> int:
    """How many numbers a box has. If the file leaves that open it is 4, and a run with any other fails."""
    width = dims_of(op.tensor("BBoxes"), 3)[2]
    if width not in (-1, *supported):
        raise ValueError(f"only boxes of {' or '.join(map(str, supported))} numbers are supported, not of {width}")
    return 4 if width == -1 else width


def overlap_limits(threshold: float, eta: float) -> list[float]:
    """Adaptive NMS's IoU thresholds, indexed by the number of boxes kept so far. The last holds from there on."""
    if not 0 <= threshold <= 1 or not eta >= 0:
        raise ValueError(f"the overlap threshold {threshold} should lie between 0 and 1, and eta={eta} be at least 0")
    limits = [np.float32(threshold)]
    while eta < 1 and limits[-1] > 0.5:
        if len(limits) == SMALL:
            raise ValueError(f"eta={eta} is too close to 1")
        limits.append(limits[-1] * np.float32(eta))
    return [float(limit) for limit in limits]


def _overlaps(b: TypedBuilder, boxes: ir.Value, normalized: bool) -> ir.Value:
    """[i, j] is the intersection over union of boxes i and j if i comes first, and otherwise 0.

    Unless normalized, a box includes its last pixel. An inverted box has no area.
    """
    zero = b.like(0, boxes)
    pixel = b.like(not normalized, boxes)

    def area(width: ir.Value, height: ir.Value) -> ir.Value:
        whole = b.Mul(width, height) if normalized else b.Mul(b.Add(width, pixel), b.Add(height, pixel))
        return b.Where(b.Less(b.Min(width, height), zero), zero, whole)

    def paired(op_type: str, row: ir.Value) -> ir.Value:
        return b.node(op_type, [b.Reshape(row, [-1, 1]), row])[0]

    left, top, right, bottom = b.node("Split", [b.Transpose(boxes, perm=[1, 0]), [1, 1, 1, 1]], outputs=4)
    width = b.Sub(paired("Min", right), paired("Max", left))
    height = b.Sub(paired("Min", bottom), paired("Max", top))
    shared = area(width, height)
    ratios = b.Div(shared, b.Sub(paired("Add", area(b.Sub(right, left), b.Sub(bottom, top))), shared))
    return b.Trilu(b.Where(b.Less(b.Min(width, height), zero), zero, ratios), 1)


def _detections(op: OpCall, suppress: Suppress, by_class: bool) -> tuple[ir.Value, ...]:
    """Run `suppress` on each image and class. Returns rows (class, score, box), their boxes' indices, and counts.

    The classes share the boxes [N, M, 4], with scores [N, classes, M]. After a second stage each has its own instead:
    boxes [regions, classes, 4] and scores [regions, classes], with the number of each image's regions in RoisNum.
    """
    all_boxes = op.tensor("BBoxes")
    all_scores = op.tensor("Scores")
    shared = len(dims_of(all_scores, *((2, 3) if by_class else (3,)))) == 3
    op.ignore("RoisNum")  # which Paddle reads only with scores of two axes
    sizes = None if shared else op.b.Reshape(op.index("RoisNum"), [-1])
    threshold = op.number("score_threshold")
    background = op.integer("background_label", default=0)
    per_class = op.integer("nms_top_k")
    per_image = op.integer("keep_top_k")
    no_integers = op.b.const([])
    no_scores = op.b.like([], all_scores)
    boxes = op.b.Flatten(all_boxes, axis=2)

    def one_image(b: TypedBuilder, image: ir.Value, state: list[ir.Value]) -> tuple[None, list[ir.Value]]:
        if sizes is None:
            scores = b.Gather(all_scores, image)
            places = b.Add(b.positions(b.size(scores, 1)), b.Mul(image, b.size(scores, 1)))
        else:
            rows = b.Add(b.positions(b.Gather(sizes, image)), b.Gather(b.CumSum(sizes, 0, exclusive=1), image))
            scores = b.Transpose(b.Gather(all_scores, rows), perm=[1, 0])
            places = b.Mul(rows, b.size(scores, 0))  # of the first class's boxes
        passing = b.Greater(scores, b.like(threshold, scores))
        present = b.Greater(b.ReduceSum(b.cast(passing, DataType.FLOAT), [1], keepdims=0), 0.0)
        foreground = b.Not(b.Equal(b.positions(b.size(scores, 0)), background))
        classes = b.true_positions(b.And(b.And(present, foreground), np.array(per_class != 0)))

        def one_class(b: TypedBuilder, step: ir.Value, state: list[ir.Value]) -> tuple[None, list[ir.Value]]:
            label = b.Gather(classes, step)
            row = b.Gather(scores, label)
            picks = b.true_positions(b.Gather(passing, label))
            picks = b.Gather(picks, regions.best(b, b.Gather(row, picks), per_class))
            sources = b.Gather(places, picks) if shared else b.Add(b.Gather(places, picks), label)
            stays, kept = suppress(b, b.Gather(boxes, sources), b.Gather(row, picks))
            order = b.true_positions(stays)
            if not shared:  # Paddle then lists a class's boxes as they were given, not by score
                order = b.Gather(order, regions.ascending(b, b.Gather(picks, order)))
            found = [b.Expand(label, b.Shape(order)), b.Gather(kept, order), b.Gather(sources, order)]
            return None, regions.append(b, state, found)

        found = b.loop(b.Size(classes), None, [no_integers, no_scores, no_integers], one_class)
        order = regions.best(b, found[1], per_image)
        if by_class:  # the order in which they were found
            order = b.top(order, b.Size(order), largest=False)[0]
        return None, regions.append(b, state, [*(b.Gather(part, order) for part in found), b.Shape(order)])

    b = op.b
    initial = [no_integers, no_scores, no_integers, no_integers]
    labels, scores, picks, counts = b.loop(b.size(all_scores if sizes is None else sizes, 0), None, initial, one_image)
    columns = [b.Unsqueeze(part, [1]) for part in (b.cast(labels, dtype_of(scores)), scores)]
    rows = b.Concat(*columns, b.Gather(boxes, picks), axis=1)
    return rows, b.cast(b.Unsqueeze(picks, [1]), DataType.INT32), b.cast(counts, DataType.INT32)
