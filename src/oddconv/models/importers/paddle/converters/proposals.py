"""The region proposal ops of a two-stage detector: generating proposals, and routing them to and from FPN levels."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters import regions
from oddconv.models.importers.paddle.converters.boxes import decode
from oddconv.models.importers.paddle.converters.nms import overlap_limits
from oddconv.models.importers.paddle.table import Result, converts
from oddconv.models.importers.paddle.values import LAST, TypedBuilder, dims_of, dtype_of

_MOST_GROWTH = math.log(1000 / 16)  # a proposal's side is at most 62.5 times its anchor's
_MOST_LEVELS = 100


@converts(
    "generate_proposals_v2/generate_proposals generate_proposals/",
    "Scores BboxDeltas ImShape Anchors Variances",
    "RpnRois RpnRoiProbs RpnRoisNum",
)
def generate_proposals(op: OpCall) -> Result:
    """`generate_proposals`: decode the best anchors, clip them to the image, drop the small ones, and apply NMS.

    An image with no box left gets one of zeros. The first version of the op is given each image's scale too.
    """
    b = op.b
    scaled = op.op.type == "generate_proposals"
    all_scores = _by_anchor(b, op.tensor("Scores"), [])
    all_deltas = _by_anchor(b, op.tensor("BboxDeltas"), [4])
    anchors, variances = (b.Reshape(op.tensor(slot), [-1, 4]) for slot in ("Anchors", "Variances"))
    sizes = op.tensor("ImInfo" if scaled else "ImShape")
    whole_pixels = scaled or op.flag("pixel_offset", default=True)
    before = op.integer("pre_nms_topN", "pre_nms_top_n")
    after = op.integer("post_nms_topN", "post_nms_top_n")
    least = max(op.number("min_size"), 1)
    threshold = op.number("nms_thresh")
    eta = op.number("eta", default=1)
    limits = overlap_limits(threshold, eta) if threshold > 0 else None

    def one_image(b: TypedBuilder, image: ir.Value, state: list[ir.Value]) -> tuple[None, list[ir.Value]]:
        scores = b.Gather(all_scores, image)
        size = b.Gather(sizes, image)
        zero = b.like(0, scores)
        pixel = b.like(whole_pixels, scores)
        picks = regions.best(b, scores, before or -1)
        deltas = b.Mul(b.Gather(b.Gather(all_deltas, image), picks), b.Gather(variances, picks))
        boxes = decode(b, b.Gather(anchors, picks), deltas, pixel, _MOST_GROWTH)
        boxes = b.Max(b.Min(boxes, b.Sub(b.Gather(size, [1, 0, 1, 0]), pixel)), zero)

        low, high = regions.halves(b, boxes)
        sides = b.Add(b.Sub(high, low), pixel)
        measured = b.Add(b.Div(b.Sub(high, low), b.Gather(size, 2)), pixel) if scaled else sides
        fits = b.GreaterOrEqual(measured, b.like(least, scores))
        if whole_pixels:
            fits = b.And(fits, b.LessOrEqual(b.Add(low, b.Div(sides, b.like(2, scores))), b.Gather(size, [1, 0])))
        stays = b.true_positions(b.And(b.Gather(fits, 0, axis=1), b.Gather(fits, 1, axis=1)))
        if limits is not None:  # without suppression Paddle does not apply post_nms_top_n either
            most = b.const(after) if after > 0 else b.Size(stays)
            stays = b.Gather(stays, _suppress(b, b.Gather(boxes, stays), limits, most, whole_pixels))

        rows = b.Gather(b.Concat(boxes, b.Unsqueeze(b.Gather(scores, picks), [1]), axis=1), stays)
        count = b.Max(b.Shape(stays), 1)
        rows = b.Slice(b.Concat(rows, b.like(np.zeros((1, 5)), scores), axis=0), [0], count)
        return None, regions.append(b, state, [rows, count])

    rows, counts = b.loop(b.size(all_scores, 0), None, [b.like(np.zeros((0, 5)), all_scores), b.const([])], one_image)
    return *b.node("Split", [rows, [4, 1]], {"axis": 1}, outputs=2), b.cast(counts, DataType.INT32)


def _by_anchor(b: TypedBuilder, x: ir.Value, row: list[int]) -> ir.Value:
    """From a head's output [N, anchors * row, H, W] to [N, H * W * anchors, *row]."""
    dims_of(x, 4)
    return b.Reshape(b.Transpose(x, perm=[0, 2, 3, 1]), [0, -1, *row])


def _suppress(b: TypedBuilder, boxes: ir.Value, limits: list[float], most: ir.Value, whole_pixels: bool) -> ir.Value:
    """Greedy NMS: the indices of up to `most` kept boxes. `boxes` are sorted best first, and each has an area.

    There may be many thousands, so no matrix of their overlaps is made.
    """
    places = b.positions(b.size(boxes, 0))
    if len(limits) == 1 and not whole_pixels and boxes.dtype == DataType.FLOAT:  # then ONNX's rule is Paddle's
        merits = b.Unsqueeze(b.cast(b.Sub(b.Size(places), places), DataType.FLOAT), [0, 1])
        found = b.NonMaxSuppression(b.Unsqueeze(boxes, [0]), merits, b.vector([most]), limits)
        return b.Gather(found, 2, axis=1)
    pixel = b.like(whole_pixels, boxes)
    lows, highs = regions.halves(b, boxes)
    areas = regions.area(b, b.Sub(highs, lows), pixel)

    def keep_first(b: TypedBuilder, step: ir.Value, state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        """Keep the best waiting box, and drop those over the IoU limit. The limit only falls, so none returns."""
        kept, waiting, worst = state
        first = b.Slice(waiting, [0], [1])
        waiting = b.Slice(waiting, [1], [LAST])
        high = b.Min(b.Gather(highs, waiting), b.Gather(highs, first))
        low = b.Max(b.Gather(lows, waiting), b.Gather(lows, first))
        shared = regions.area(b, b.Sub(high, low), pixel)
        union = b.Sub(b.Add(b.Gather(areas, waiting), b.Gather(areas, first)), shared)
        worst = b.Max(b.Slice(worst, [1], [LAST]), b.Div(shared, union))
        limit = b.Gather(b.like(limits, boxes), b.Min(b.Add(step, 1), len(limits) - 1))
        left = b.true_positions(b.LessOrEqual(worst, limit))
        return b.Greater(b.Size(left), 0), [
            b.Concat(kept, first, axis=0),
            b.Gather(waiting, left),
            b.Gather(worst, left),
        ]

    initial = [b.const([]), places, b.Expand(b.like(0, boxes), b.Shape(places))]
    return b.loop(most, b.Greater(b.Size(places), 0), initial, keep_first)[0]


@converts("distribute_fpn_proposals", "FpnRois RoisNum", "MultiFpnRois MultiLevelRoIsNum RestoreIndex")
def distribute_fpn_proposals(op: OpCall) -> Result:
    """`distribute_fpn_proposals`: assign each box to a pyramid level by its size.

    A box of side `refer_scale` goes to `refer_level`, and one of twice that side to the next. Returns each level's
    boxes, their counts by image, and each box's index once the levels are concatenated.
    """
    b = op.b
    boxes = op.tensor("FpnRois")
    counts = op.optional("RoisNum")
    dims_of(boxes, 2)
    first = op.integer("min_level", least=1)
    last = op.integer("max_level", least=first)
    refer_level = op.integer("refer_level", least=0)
    if max(last, refer_level) > _MOST_LEVELS:
        raise ValueError(f"max_level={last} and refer_level={refer_level} should be at most {_MOST_LEVELS}")
    if counts is not None:
        counts = b.cast(counts, DataType.INT64)
        boxes = b.Gather(boxes, b.positions(b.ReduceSum(counts, keepdims=0)))

    low, high = regions.halves(b, boxes)
    area = regions.area(b, b.Sub(high, low), b.like(op.flag("pixel_offset", default=True), boxes))
    side = b.cast(b.Sqrt(b.cast(area, DataType.DOUBLE)), dtype_of(boxes))  # onnxruntime 1.19 is inexact in float32
    ratio = b.Add(b.Div(side, b.like(op.integer("refer_scale", least=1), boxes)), b.like(1e-6, boxes))
    starts = _level_starts(range(first + 1, last + 1), refer_level, dtype_of(boxes))
    reached = b.GreaterOrEqual(b.Unsqueeze(ratio, [1]), b.like(starts, boxes))
    levels = b.ReduceSum(b.cast(reached, DataType.INT64), [1], keepdims=0)

    members = [b.true_positions(b.Equal(levels, level)) for level in range(last - first + 1)]
    restore = b.cast(b.Unsqueeze(regions.ascending(b, b.Concat(*members, axis=0)), [1]), DataType.INT32)
    dealt = [b.Gather(boxes, rows) for rows in members]
    if counts is None:
        return dealt, None, restore
    images = regions.owners(b, counts, b.size(boxes, 0))
    return dealt, [regions.tally(b, b.Gather(images, rows), counts) for rows in members], restore


def _level_starts(levels: range, refer_level: int, dtype: DataType) -> list[float]:
    """The least ratio of sides at which Paddle's rounded `log2(ratio) + refer_level` reaches each level.

    That is a little under a power of two. Comparing with it leaves nothing to a runtime's own logarithm.
    """
    real = np.float64 if dtype == DataType.DOUBLE else np.float32
    starts = []
    for level in levels:
        start = real(2.0 ** (level - refer_level))
        while real(math.log2(below := np.nextafter(start, real(0)))) + real(refer_level) >= level:
            start = below
        starts.append(float(start))
    return starts


@converts("collect_fpn_proposals", "MultiLevelRois MultiLevelScores MultiLevelRoIsNum", "FpnRois RoisNum")
def collect_fpn_proposals(op: OpCall) -> Result:
    """`collect_fpn_proposals`: the batch's best boxes from all levels, grouped by image, and each image's count."""
    b = op.b
    levels = op.tensors("MultiLevelRois")
    scores = op.tensors("MultiLevelScores")
    counts = [b.cast(each, DataType.INT64) for each in op.tensors("MultiLevelRoIsNum")]
    if not len(levels) == len(scores) == len(counts):
        raise ValueError(f"it has {len(levels)} levels of boxes, {len(scores)} of scores and {len(counts)} of counts")
    images = [regions.owners(b, each, b.size(boxes, 0)) for boxes, each in zip(levels, counts, strict=True)]
    most = op.integer("post_nms_topN", "post_nms_topn", least=0)
    picks = regions.best(b, b.Concat(*(b.Reshape(each, [-1]) for each in scores), axis=0), most)
    chosen = b.Gather(b.Concat(*images, axis=0), picks)
    picks = b.Gather(picks, regions.ascending(b, chosen))
    return b.Gather(b.Concat(*levels, axis=0), picks), regions.tally(b, chosen, counts[0])
