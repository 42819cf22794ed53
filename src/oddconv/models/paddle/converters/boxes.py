"""Decoding a YOLO head into boxes and scores."""

import numpy as np
import onnx_ir as ir

from oddconv.models.paddle.call import Call
from oddconv.models.paddle.table import converts
from oddconv.models.paddle.values import LAST, dims_of, dtype_of


@converts("yolo_box", "X ImgSize", "Boxes Scores")
def yolo_box(op: Call) -> tuple[ir.Value, ir.Value]:
    """Each anchor has channels x, y, w, h, objectness and the classes. `iou_aware` puts one more each in front."""
    b, x = op.b, op.tensor("X")
    dims_of(x, 4)
    anchors, classes = np.reshape(op.integers("anchors"), (-1, 1, 2)), op.integer("class_num", least=1)
    count, stretch, weight = len(anchors), op.number("scale_x_y", default=1), op.number("iou_aware_factor", default=0.5)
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
    low, high = b.Sub(centre, half), b.Add(centre, half)
    if op.flag("clip_bbox", default=True):
        low, high = b.Relu(low), b.Min(high, b.Sub(image, b.like(1, x)))

    weak, zero = b.Less(confidence, b.like(op.number("conf_thresh"), x)), b.like(0, x)
    boxes = b.Where(weak, zero, b.Concat(low, high, axis=3))
    scores = b.Mul(b.Where(weak, zero, confidence), b.Sigmoid(logits))
    return b.Reshape(boxes, [0, -1, 4]), b.Reshape(scores, [0, -1, classes])
