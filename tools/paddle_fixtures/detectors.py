"""Miniatures of the deformable models of PaddleDetection and PaddleOCR, with the ops that their exports hold."""

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional as F
from paddle.vision import ops

from tools.paddle_fixtures.operators import Example, randomised


class Deformable(nn.Layer):
    def __init__(self, before: int, after: int, stride: int = 1) -> None:
        super().__init__()
        self.predict, self.norm = nn.Conv2D(before, 27, 3, stride, 1), randomised(nn.BatchNorm2D(after))
        self.convolve = ops.DeformConv2D(before, after, 3, stride, 1)

    def forward(self, x: Tensor) -> Tensor:
        offset, logits = paddle.split(self.predict(x), [18, 9], 1)
        return F.mish(self.norm(self.convolve(x, offset, F.sigmoid(logits))) - 0.5)


def with_outputs(op_type: str, inputs: dict, dtypes: dict[str, str], attributes: dict) -> list[Tensor]:
    """The results of a Paddle 2 op that has no public function. `dtypes` names its outputs."""
    helper = paddle.base.layer_helper.LayerHelper(op_type)
    outputs = {name: helper.create_variable_for_type_inference(dtype) for name, dtype in dtypes.items()}
    helper.append_op(type=op_type, inputs=inputs, outputs=outputs, attrs=attributes)
    return list(outputs.values())


def multiclass_nms(boxes: Tensor, scores: Tensor, counts: Tensor | None = None, **attributes: object) -> list[Tensor]:
    """Paddle has no public function for this op. The attributes are in the order of its kernel's arguments."""
    if paddle.in_dynamic_mode() or not paddle.__version__.startswith("2."):
        return list(paddle._C_ops.multiclass_nms3(boxes, scores, counts, *attributes.values()))
    inputs = {"BBoxes": boxes, "Scores": scores} | ({} if counts is None else {"RoisNum": counts})
    dtypes = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    return with_outputs("multiclass_nms3", inputs, dtypes, attributes)


class Detector(nn.Layer):
    def example(self, rng: np.random.Generator, second: bool) -> Example:
        shape = (1, 3, 16, 16) if second else (2, 3, 12, 12)
        return {"image": rng.standard_normal(shape, np.float32), "size": rng.integers(50, 99, (shape[0], 2), np.int32)}


class Yolo(Detector):
    """PP-YOLO: coordinate channels, pyramid pooling, and both kinds of suppression."""

    def __init__(self) -> None:
        super().__init__()
        self.body, self.head, self.aware = Deformable(3, 4, 2), nn.Conv2D(10, 16, 1), nn.Conv2D(10, 18, 1)

    def forward(self, image: Tensor, size: Tensor) -> list[Tensor]:
        x = self.body(image)
        batch, side = paddle.shape(x)[0], paddle.shape(x)[3]
        ramp = (paddle.arange(side).astype("float32") / (side.astype("float32") - 1) * 2 - 1).reshape([1, 1, 1, -1])
        ramp = ramp.expand([batch, 1, side, side])
        x = paddle.concat([x, F.max_pool2d(x, 5, 1, 2), ramp, ramp.transpose([0, 1, 3, 2])], 1)
        boxes, scores = ops.yolo_box(self.head(x), size, [6, 8, 10, 5], 3, 0.3, 2, scale_x_y=1.05)
        results = [boxes, scores, *ops.yolo_box(self.aware(x), size, [6, 8, 10, 5], 3, 0.3, 2, False, iou_aware=True)]
        scores = scores.transpose([0, 2, 1])
        results += ops.matrix_nms(
            boxes, scores, 0.1, 0.15, -1, 20, background_label=-1, normalized=False, return_index=True
        )
        results += ops.matrix_nms(boxes, scores, 0.1, 0.1, 15, -1, use_gaussian=True)[:2]
        results += ops.matrix_nms(boxes, scores, 2.0, 0.1, 15, 10)[:2]
        for threshold, most, kept, normalized, background in ((0.1, 30, 12, False, -1), (0.2, -1, -1, True, 1)):
            results += multiclass_nms(
                boxes, scores, score_threshold=threshold, nms_top_k=most, keep_top_k=kept, nms_threshold=0.45,
                normalized=normalized, nms_eta=1.0, background_label=background,
            )  # fmt: skip
        return results


class Centres(Detector):
    """CenterNet and TTFNet: deformable upsampling, and boxes at the peaks of a heat map."""

    def __init__(self) -> None:
        super().__init__()
        self.down, self.node = Deformable(3, 4, 2), Deformable(4, 4)
        self.up, self.skip = nn.Conv2DTranspose(4, 4, 4, 2, 1, groups=4, bias_attr=False), nn.Conv2D(3, 4, 1)
        self.heat, self.extent = nn.Conv2D(4, 3, 1), nn.Conv2D(4, 2, 1)

    def forward(self, image: Tensor, size: Tensor) -> list[Tensor]:
        x = self.node(self.up(self.down(image)) + self.skip(image))[:1]
        heat, width = F.sigmoid(self.heat(x)), paddle.shape(x)[3].astype("int64")
        peaks = heat * (F.max_pool2d(heat, 3, 1, 1) == heat).astype("float32")
        scores, places = paddle.topk(peaks.reshape([3, -1]), 4)
        scores, best = paddle.topk(scores.reshape([-1]), 6)
        places = paddle.gather(places.reshape([-1]), best)
        centres = paddle.stack([places % width, places // width], 1).astype("float32")
        extents = paddle.gather(self.extent(x).transpose([0, 2, 3, 1]).reshape([-1, 2]), places).exp()
        boxes = paddle.concat([centres - extents, centres + extents], 1) * size[:1].tile([1, 2]).astype("float32")
        return [boxes, scores, best // 4]


class Text(Detector):
    """DB++: a feature pyramid, attention over its scales, and a transposed head."""

    def __init__(self) -> None:
        super().__init__()
        self.fine, self.coarse, self.attend = Deformable(3, 4, 2), Deformable(4, 4, 2), nn.Conv2D(1, 2, 3, padding=1)
        self.head = nn.Sequential(
            nn.Conv2DTranspose(8, 2, 2, 2), randomised(nn.BatchNorm(2, act="relu")), nn.Conv2D(2, 1, 1)
        )

    def example(self, rng: np.random.Generator, second: bool) -> Example:
        return {"image": super().example(rng, second)["image"]}

    def forward(self, image: Tensor) -> list[Tensor]:
        fine = self.fine(image)
        scales = [fine, F.upsample(self.coarse(fine), scale_factor=2, mode="nearest", align_mode=1)]
        attention = F.sigmoid(self.attend(paddle.concat(scales, 1).mean(1, keepdim=True)))
        return [F.sigmoid(self.head(paddle.concat([attention[:, i : i + 1] * scales[i] for i in range(2)], 1)))]


class Reader(nn.Layer):
    """CRNN and SAR: recurrent layers over the columns of a line of text, and causal attention."""

    def __init__(self) -> None:
        super().__init__()
        self.body, self.symbols = Deformable(3, 4, 2), nn.Embedding(6, 4, padding_idx=0)
        self.encode, self.decode = nn.LSTM(4, 3, 2, "bidirectional"), nn.GRU(4, 3)

    def example(self, rng: np.random.Generator, second: bool) -> Example:
        return {"image": rng.standard_normal((1, 3, 4, 18) if second else (2, 3, 6, 12), np.float32)}

    def forward(self, image: Tensor) -> list[Tensor]:
        columns = F.adaptive_avg_pool2d(self.body(image), [1, 6]).squeeze(2).transpose([0, 2, 1])
        encoded, (hidden, cell) = self.encode(columns)
        decoded, _ = self.decode(self.symbols(encoded.argmax(2)), hidden[-1:])
        return [encoded, cell, paddle.einsum("ntc,nsc->nts", decoded, decoded).tril()]


class Regions(Detector):
    """Faster R-CNN: proposals image by image in a loop, a pyramid with an empty level, and a box for each class."""

    def __init__(self) -> None:
        super().__init__()
        self.fine, self.coarse = Deformable(3, 4, 2), Deformable(4, 4, 2)
        self.propose, self.head = nn.Conv2D(4, 5, 3, padding=1), nn.Linear(16, 15)

    def proposals(self, level: Tensor, stride: int, size: Tensor) -> tuple[Tensor, Tensor]:
        scores, deltas = paddle.split(self.propose(level), [1, 4], 1)
        ones = paddle.ones_like(scores[0, 0])
        anchors = (paddle.stack([ones.cumsum(1) - 2, ones.cumsum(0) - 2, ones.cumsum(1), ones.cumsum(0)], -1)) * stride
        variances = paddle.ones_like(anchors) / 4
        return ops.generate_proposals(scores, deltas, size, anchors, variances, 20, 8, 0.7, return_rois_num=True)[:2]

    def forward(self, image: Tensor, size: Tensor) -> list[Tensor]:
        fine = self.fine(image)
        coarse, size = self.coarse(fine), size.astype("float32") / 5
        regions, counts = [], []
        for i in range(paddle.shape(image)[0]):
            small = self.proposals(fine[i : i + 1], 2, size[i : i + 1])
            large = self.proposals(coarse[i : i + 1], 4, size[i : i + 1])
            best = paddle.topk(paddle.concat([small[1], large[1]]).flatten(), 10)[1]
            regions.append(paddle.gather(paddle.concat([small[0], large[0]]), best))
            counts.append(paddle.shape(best)[:1].astype("int32"))
        regions, counts = paddle.concat(regions), paddle.concat(counts)
        dealt, restore, shares = ops.distribute_fpn_proposals(regions, 1, 4, 2, 5, rois_num=counts)
        levels = [fine, coarse, coarse, coarse]
        pooled = [ops.roi_align(levels[i], dealt[i], shares[i], 2, 0.5 if i == 0 else 0.25) for i in range(4)]
        logits, deltas = self.head(paddle.gather(paddle.concat(pooled), restore).flatten(1)).split([3, 12], 1)
        boxes = ops.box_coder(regions, [0.1, 0.1, 0.2, 0.2], deltas.reshape([-1, 3, 4]), "decode_center_size", axis=1)
        found = multiclass_nms(
            boxes, F.softmax(logits), counts, score_threshold=0.1, nms_top_k=-1, keep_top_k=12, nms_threshold=0.4,
            normalized=True, nms_eta=1.0, background_label=2,
        )  # fmt: skip
        return [*found, *shares]


class Rotated(nn.Layer):
    """The end of PP-YOLOE-R and S2ANet: suppression of boxes that are given by their four corners."""

    def example(self, rng: np.random.Generator, second: bool) -> Example:
        """Rectangles. The second has any four points, so that most boxes are concave or cross themselves."""
        images, count = (1, 120) if second else (2, 60)
        x, y, dx, dy, heading = rng.uniform([0, 0, 2, 1, -3], [20, 20, 9, 4, 3], (images, count, 1, 5)).T
        rectangles = (x + 1j * y + np.exp(1j * heading) * (dx.T * [1, -1, -1, 1] + 1j * dy.T * [1, 1, -1, -1]).T).T
        corners = np.stack([rectangles.real, rectangles.imag], 3)
        if second:
            corners = corners.mean(2, keepdims=True) + rng.uniform(-8, 8, corners.shape)
        corners[:, ::3] = corners[:, ::3, ::-1]
        corners[:, 7::20] = corners[:, 6::20]
        corners[:, 9::20] = corners[:, 9::20, :1]
        scores = rng.integers(0, 50, (images, 3, count)) / 50
        return {"boxes": corners.reshape(images, count, 8).astype(np.float32), "scores": scores.astype(np.float32)}

    def forward(self, boxes: Tensor, scores: Tensor) -> list[Tensor]:
        results = []
        for floor, most, kept, threshold, eta, background in (
            (0.1, -1, -1, 0.1, 1.0, -1),
            (0.3, 30, 25, 0.0, 1.0, 1),
            (0.0, -1, -1, 0.9, 0.9, 0),
            (2.0, -1, -1, 0.3, 1.0, -1),
        ):
            results += multiclass_nms(
                boxes, scores, score_threshold=floor, nms_top_k=most, keep_top_k=kept, nms_threshold=threshold,
                normalized=False, nms_eta=eta, background_label=background,
            )  # fmt: skip
        return results


MODELS = {kind.__name__.lower(): kind for kind in (Yolo, Centres, Text, Reader, Regions, Rotated)}
