"""Decoding a detection head's output into boxes: YOLO's, and deltas against prior boxes."""

import numpy as np
import onnx_ir as ir

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters import regions
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import LAST, TypedBuilder, dims_of, dtype_of


@converts("yolo_box", "X ImgSize", "Boxes Scores")
def yolo_box(op: OpCall) -> tuple[ir.Value, ir.Value]:
    """`yolo_box`: decode a YOLO head into boxes [N, n, 4] in image pixels, and scores [N, n, classes].

    Each anchor has the channels x, y, w, h, objectness and the classes. With `iou_aware`, one IoU channel for each
    anchor comes before them all.
    """
    b = op.b
    x = op.tensor("X")
    dims_of(x, 4)
    anchors = np.reshape(op.integers("anchors"), (-1, 1, 2))
    classes = op.integer("class_num", least=1)
    count = len(anchors)
    stretch = op.number("scale_x_y", default=1)
    weight = op.number("iou_aware_factor", default=0.5)
    overlap = b.Slice(x, [0], [count], [1]) if op.flag("iou_aware") else None
    if overlap is not None:
        x = b.Slice(x, [count], [LAST], [1])

    cells = b.Transpose(b.Reshape(x, [0, count, 5 + classes, -1]), perm=[0, 1, 3, 2])  # [N, anchors, H W, 5 + classes]
    centre, size, confidence, logits = b.node("Split", [cells, [2, 2, 1, classes]], {"axis": 3}, outputs=4)
    confidence = b.Sigmoid(confidence)
    if overlap is not None:
        overlap = b.Sigmoid(b.Reshape(overlap, [0, 0, -1, 1]))
        confidence = b.Mul(b.Pow(confidence, b.like(1 - weight, x)), b.Pow(overlap, b.like(weight, x)))

    # Pairs run (x, y) from here on.
    width = b.size(x, 3)
    places = b.Unsqueeze(b.positions(b.Mul(b.size(x, 2), width)), [1])
    corner = b.cast(b.Concat(b.Mod(places, width), b.Div(places, width), axis=1), dtype_of(x))
    grid = b.cast(b.Gather(b.Shape(x), [3, 2]), dtype_of(x))
    image = b.cast(b.Reshape(b.Gather(op.tensor("ImgSize"), [1, 0], axis=1), [-1, 1, 1, 2]), dtype_of(x))
    within = b.Add(b.Mul(b.Sigmoid(centre), b.like(stretch, x)), b.like((1 - stretch) / 2, x))
    centre = b.Div(b.Mul(b.Add(corner, within), image), grid)
    network = b.Mul(grid, b.like(2 * op.integer("downsample_ratio", least=1), x))
    half = b.Div(b.Mul(b.Mul(b.Exp(size), b.like(anchors, x)), image), network)
    low = b.Sub(centre, half)
    high = b.Add(centre, half)
    if op.flag("clip_bbox", default=True):
        low = b.Relu(low)
        high = b.Min(high, b.Sub(image, b.like(1, x)))

    weak = b.Less(confidence, b.like(op.number("conf_thresh"), x))
    zero = b.like(0, x)
    boxes = b.Where(weak, zero, b.Concat(low, high, axis=3))
    scores = b.Mul(b.Where(weak, zero, confidence), b.Sigmoid(logits))
    return b.Reshape(boxes, [0, -1, 4]), b.Reshape(scores, [0, -1, classes])


def _centre_and_size(b: TypedBuilder, boxes: ir.Value, pixel: ir.Value) -> tuple[ir.Value, ir.Value]:
    low, high = regions.halves(b, boxes)
    size = b.Add(b.Sub(high, low), pixel)
    return b.Add(low, b.Mul(size, b.like(0.5, boxes))), size


def decode(
    b: TypedBuilder, priors: ir.Value, deltas: ir.Value, pixel: ir.Value, most_growth: float | None = None
) -> ir.Value:
    """Boxes from deltas: a shift of the centre in units of the prior's size, and the logarithm of its growth.

    `pixel` is 1 where a box includes its last pixel, and otherwise 0.
    """
    centre, size = _centre_and_size(b, priors, pixel)
    shift, growth = regions.halves(b, deltas)
    if most_growth is not None:
        growth = b.Min(growth, b.like(most_growth, deltas))
    centre = b.Add(b.Mul(shift, size), centre)
    half = b.Mul(b.Mul(b.Exp(growth), size), b.like(0.5, deltas))
    return b.Concat(b.Sub(centre, half), b.Sub(b.Add(centre, half), pixel), axis=-1)


@converts("box_coder", "PriorBox PriorBoxVar TargetBox", "OutputBox")
def box_coder(op: OpCall) -> ir.Value:
    """`box_coder`: encode targets [N, 4] against every prior [M, 4], or decode deltas [N, M, 4]. Both give [N, M, 4].

    In decoding, `axis`=1 gives each row its own prior, instead of each column.
    """
    b = op.b
    priors = op.tensor("PriorBox")
    targets = op.tensor("TargetBox")
    encodes = op.choice(("encode_center_size", "decode_center_size"), "code_type") == "encode_center_size"
    pixel = b.like(not op.flag("box_normalized", default=True), targets)
    axis = op.integer("axis", default=0)
    variances = op.optional("PriorBoxVar")
    listed = op.numbers("variance", default=[])
    dims_of(priors, 2)
    dims_of(targets, 2 if encodes else 3)
    if axis not in (0, 1):
        raise ValueError(f"axis={axis} should be 0 or 1")
    if len(listed) not in ((0, 4) if variances is None else (0,)):
        raise ValueError(f"variance={listed!r:.60} should hold 4 numbers, or none if PriorBoxVar is given")
    if variances is None:
        variances = b.like([listed or [1] * 4], targets)
    if not encodes:
        return decode(b, b.Unsqueeze(priors, [axis]), b.Mul(b.Unsqueeze(variances, [axis]), targets), pixel)

    centre, size = _centre_and_size(b, priors, pixel)
    low, high = regions.halves(b, b.Unsqueeze(targets, [1]))
    shift = b.Div(b.Sub(b.Mul(b.Add(low, high), b.like(0.5, targets)), centre), size)  # no pixel is added here
    growth = b.Log(b.Abs(b.Div(b.Add(b.Sub(high, low), pixel), size)))
    return b.Div(b.Concat(shift, growth, axis=-1), variances)
