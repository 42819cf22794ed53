"""The ops of two-stage detectors, on boxes that are made from a case's one input.

No two scores are equal, since Paddle leaves the order of ties open.
"""

import numpy as np
import paddle
from paddle import Tensor
from paddle.vision import ops

from tools.paddle_fixtures.detectors import multiclass_nms, with_outputs


def _constant(values: object, like: Tensor) -> Tensor:
    return paddle.assign(np.float32(values)).astype(like.dtype)


def _noise(like: Tensor) -> Tensor:
    """Distinct numbers between -1 and 1, in the shape of `like`."""
    return paddle.ones_like(like).flatten().cumsum().sin().reshape(paddle.shape(like))


def _head(x: Tensor) -> list[Tensor]:
    """Scores, deltas, image sizes with a scale, anchors and variances, for two anchors at each pixel of `x`."""
    x = x.clip(-3, 3)
    deltas = x.tile([1, 4, 1, 1])
    deltas = deltas * _noise(deltas) * _constant([1, 1, 1, 1, 1, 1, 5, 1], x).reshape([8, 1, 1])  # some grow too much
    ones = paddle.ones_like(x[0].transpose([1, 2, 0]))
    centres = paddle.stack([ones.cumsum(1), ones.cumsum(0)] * 2, -1) * 3
    anchors = centres + _constant([[-4, -3, 4, 3], [-1, -2, 1, 2]], x)
    anchors = anchors * _constant([[1, 1, 1, 1], [0.1, 1, 0.1, 1]], x)
    sizes = paddle.ones_like(x[:, 0, 0, :1]).cumsum(0) * _constant([6, 8, 0.75], x) + _constant([1.5, 0, 0], x)
    return [x + _noise(x) / 5, deltas, sizes, anchors, _noise(anchors) / 4 + 0.5]


def proposals(x: Tensor, **settings: object) -> list[Tensor]:
    scores, deltas, sizes, anchors, variances = _head(x)
    return ops.generate_proposals(scores, deltas, sizes[:, :2], anchors, variances, return_rois_num=True, **settings)


def scaled_proposals(x: Tensor) -> list[Tensor]:
    """The op's first version, which only Paddle 2 can write."""
    inputs = dict(zip(("Scores", "BboxDeltas", "ImInfo", "Anchors", "Variances"), _head(x), strict=True))
    outputs = {"RpnRois": "float32", "RpnRoiProbs": "float32", "RpnRoisNum": "int32"}
    settings = {"pre_nms_topN": 30, "post_nms_topN": 20, "nms_thresh": 0.6, "min_size": 3.0, "eta": 1.0}
    return with_outputs("generate_proposals", inputs, outputs, settings)


def _boxes(features: Tensor) -> Tensor:
    """One for each row. Some are inverted, and some have no area."""
    corners = features.clip(-3, 3)
    return paddle.concat([corners, corners + corners.flip(0) * 4 + 6], 1)


def _counts(rows: Tensor, *shares: float) -> Tensor:
    """The rows, shared out among images. The last image takes the rest."""
    total = paddle.shape(rows)[:1].astype("float32")
    counts = [(total * share).floor() for share in shares]
    return paddle.concat([*counts, total - sum(counts)]).astype("int32")


def distributed(features: Tensor, *levels: int, pixel_offset: bool = False) -> list[Tensor]:
    """In small feeds an image has no boxes. There are always two or more, as Paddle gives a lone box to every image."""
    boxes = paddle.concat([_boxes(features), _boxes(-features)])
    return ops.distribute_fpn_proposals(boxes, *levels, pixel_offset, _counts(boxes, 0.4, 0.05))


def at_level_edges(features: Tensor) -> list[Tensor]:
    """Squares at the sizes where a level starts, and each float32 number a little under them."""
    sides = (np.float32([[112], [224], [448]]).view(np.int32) - np.arange(48, dtype=np.int32)).view(np.float32)
    boxes = _constant(sides.reshape(-1, 1) * [0, 0, 1, 1], features) + features.clip(0, 1).sum() * 0
    return ops.distribute_fpn_proposals(boxes, 2, 5, 4, 224, rois_num=_counts(boxes, 0.5))


def collected(features: Tensor, most: int) -> list[Tensor]:
    boxes = [_boxes(features), _boxes(-features)]
    scores = [each.reshape([-1, 1]) for each in _noise(features).split(2, 1)]
    counts = [_counts(features, 0.4), _counts(features, 0.7)]
    if not paddle.__version__.startswith("2."):
        return paddle._C_ops.collect_fpn_proposals(boxes, scores, counts, most)
    inputs = {"MultiLevelRois": boxes, "MultiLevelScores": scores, "MultiLevelRoIsNum": counts}
    outputs = {"FpnRois": "float32", "RoisNum": "int32"}
    return with_outputs("collect_fpn_proposals", inputs, outputs, {"post_nms_topN": most})


def second_stage(features: Tensor, **changes: object) -> list[Tensor]:
    """Suppression among three classes that have boxes of their own. The second image has no regions."""
    boxes = paddle.stack([_boxes(features), _boxes(-features), _boxes(features / 4)], 1)
    settings = {"score_threshold": -0.5, "nms_top_k": 99, "keep_top_k": 99, "nms_threshold": 0.25, "normalized": True}
    settings |= {"nms_eta": 1.0, "background_label": -1, **changes}
    return multiclass_nms(boxes, _noise(boxes[:, :, 0]), _counts(features, 0.6, 0), **settings)


def coded(features: Tensor, code_type: str, axis: int = 0) -> list[Tensor]:
    """With every way of giving the variances, and with and without the last pixel."""
    priors = _boxes(features) + _constant([0, 0, 0.25, 0.25], features)
    targets = _constant([[0, 1, 5, 3], [2, 2, 1, 7], [-3, 0.5, 9, 1]], features)
    if code_type.startswith("decode"):
        targets = _noise(paddle.stack([priors] * 3, axis))
    variances = [(_noise(priors) + 2, True), ([0.1, 0.2, 0.3, 0.4], False)]
    return [ops.box_coder(priors, each, targets, code_type, normalized, axis) for each, normalized in variances]
