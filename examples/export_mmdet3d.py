"""Export mmdetection3d's SECOND or CenterPoint as one ONNX file: points in, boxes out.

    python examples/export_mmdet3d.py CONFIG CHECKPOINT detector.onnx

The file takes `points` [n, features], for any n, and gives `boxes`, `scores` and `labels` as `predict` does.
The voxeliser and the networks are mmdetection3d's, unchanged. Its post-processing asks in Python how many boxes are
left, which no tracer can follow, so the two classes here do the same without a branch on the data.
"""

import argparse
import math
from typing import Any

import torch
from torch import Tensor, nn

import oddconv.compat
from oddconv.torch.boxes import nms

Detections = tuple[Tensor, Tensor, Tensor]  # boxes [k, 7 or more], scores [k], labels [k]
FOOTPRINT = [0, 1, 3, 4, 6]  # a box's x, y, dx, dy and heading


def birds_eye_view(points: Tensor, preprocessor: Any, voxel_encoder: nn.Module, middle_encoder: nn.Module) -> Any:
    """One scan's feature map, [1, C, H, W]. mmdetection3d reads the batch size off the last voxel; here it is 1."""
    voxels = preprocessor.voxelize([points], None)
    if preprocessor.voxel_type == "dynamic":
        features, indices = voxel_encoder(voxels["voxels"], voxels["coors"])
    else:
        indices = voxels["coors"]
        features = voxel_encoder(voxels["voxels"], voxels["num_points"], indices)
    return middle_encoder(features, indices, 1)


def suppressed(boxes: Tensor, scores: Tensor, eligible: Tensor, threshold: float) -> Tensor:
    """The rows that rotated NMS keeps of those that are `eligible`, by falling score."""
    rows = eligible.nonzero()[:, 0]
    return rows[nms(boxes[rows][:, FOOTPRINT], scores[rows], threshold)]


def by_cell(feature_map: Tensor, columns: int) -> Tensor:
    """A map [1, A * columns, H, W] as rows [H * W * A, columns]."""
    return feature_map.permute(0, 2, 3, 1).reshape(-1, columns)


def joined(parts: list[Detections]) -> Detections:
    boxes, scores, labels = zip(*parts, strict=True)
    return torch.cat(boxes), torch.cat(scores), torch.cat(labels)


class Second(nn.Module):
    """A `VoxelNet` or `DynamicVoxelNet` with an `Anchor3DHead`. Its boxes always come by falling score."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not (model.bbox_head.test_cfg.use_rotate_nms and model.bbox_head.use_sigmoid_cls):
            raise ValueError("this recipe needs use_rotate_nms=True, and class scores with use_sigmoid=True")
        self.model = model

    def forward(self, points: Tensor) -> Detections:
        model = self.model
        head = model.bbox_head
        settings = head.test_cfg
        x = birds_eye_view(points, model.data_preprocessor, model.voxel_encoder, model.middle_encoder)
        (logits,), (deltas,), (directions,) = head(model.neck(model.backbone(x)))
        (anchors,) = head.prior_generator.grid_anchors([logits.shape[2:]], device=points.device)

        scores = by_cell(logits, head.num_classes).sigmoid()
        count = min(settings.nms_pre, len(scores)) if settings.nms_pre > 0 else len(scores)
        best = scores.amax(1).topk(count).indices
        scores = scores[best]
        size = head.box_code_size
        boxes = head.bbox_coder.decode(anchors.reshape(-1, size)[best], by_cell(deltas, size)[best])

        # The regression knows a heading only up to half a turn, and the direction classifier picks the half.
        heading = boxes[:, 6] - head.dir_offset
        heading = heading - (heading / math.pi + head.dir_limit_offset).floor() * math.pi
        heading = heading + head.dir_offset + math.pi * by_cell(directions, 2)[best].argmax(1)
        turned = torch.cat([boxes[:, :6], heading[:, None], boxes[:, 7:]], 1)

        parts = []
        for label, score in enumerate(scores.unbind(1)):
            kept = suppressed(boxes, score, score > settings.score_thr, settings.nms_thr)
            parts.append((turned[kept], score[kept], torch.full_like(kept, label)))
        boxes, scores, labels = joined(parts)
        order = scores.argsort(descending=True)[: settings.max_num]
        return boxes[order], scores[order], labels[order]


def inside(boxes: Tensor, limits: list[float]) -> Tensor:
    """Which boxes have their centre within the limits: three minima, then three maxima."""
    low, high = boxes.new_tensor(limits).reshape(2, 3)
    return ((boxes[:, :3] >= low) & (boxes[:, :3] <= high)).all(1)


class CenterPoint(nn.Module):
    """A `CenterPoint` with rotated NMS. Its boxes come task by task, each task's by falling score."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if (kind := model.pts_bbox_head.test_cfg["nms_type"]) != "rotate":
            raise ValueError(f"this recipe needs nms_type='rotate', got {kind!r}; the same checkpoint serves both")
        self.model = model
        # `predict` turns the coder's list into a tensor.
        self.limits = torch.as_tensor(model.pts_bbox_head.bbox_coder.post_center_range).tolist()

    def forward(self, points: Tensor) -> Detections:
        model = self.model
        head = model.pts_bbox_head
        x = birds_eye_view(points, model.data_preprocessor, model.pts_voxel_encoder, model.pts_middle_encoder)
        parts = []
        for task, (maps,) in enumerate(head(model.pts_neck(model.pts_backbone(x)))):
            boxes, scores, labels = self.peaks(maps)
            kept = self.survivors(boxes, scores)
            bottom = boxes[:, 2:3] - boxes[:, 5:6] / 2
            boxes = torch.cat([boxes[:, :2], bottom, boxes[:, 3:]], 1)
            parts.append((boxes[kept], scores[kept], labels[kept] + sum(head.num_classes[:task])))
        return joined(parts)

    def peaks(self, maps: dict[str, Tensor]) -> Detections:
        """The boxes of one task's hottest cells, about their centres, by falling score."""
        head = self.model.pts_bbox_head
        coder = head.bbox_coder
        height, width = maps["heatmap"].shape[2:]
        scores, places = maps["heatmap"].sigmoid().flatten().topk(coder.max_num)
        cells = places % (height * width)
        found = {name: by_cell(values, values.shape[1])[cells] for name, values in maps.items()}
        centres = (torch.stack([cells % width, cells // width], 1) + found["reg"]) * coder.out_size_factor
        centres = centres * scores.new_tensor(coder.voxel_size[:2]) + scores.new_tensor(coder.pc_range[:2])
        sizes = found["dim"].exp() if head.norm_bbox else found["dim"]
        heading = torch.atan2(found["rot"][:, :1], found["rot"][:, 1:])
        velocity = [found["vel"]] if "vel" in found else []
        return torch.cat([centres, found["height"], sizes, heading, *velocity], 1), scores, places // (height * width)

    def survivors(self, boxes: Tensor, scores: Tensor) -> Tensor:
        """The rows of one task's peaks that pass the coder's limits, NMS and the head's limits."""
        head = self.model.pts_bbox_head
        settings = head.test_cfg
        eligible = inside(boxes, self.limits) & (scores >= settings["score_threshold"])
        if head.bbox_coder.score_threshold:
            eligible = eligible & (scores > head.bbox_coder.score_threshold)
        eligible = eligible & (eligible.cumsum(0) <= settings["pre_max_size"])
        kept = suppressed(boxes, scores, eligible, settings["nms_thr"])[: settings["post_max_size"]]
        return kept[inside(boxes, settings["post_center_limit_range"])[kept]]


def export(detector: nn.Module, points: Tensor, path: str) -> None:
    """Write the detector as ONNX. Only the columns of `points` matter, not their number or their values."""
    torch.onnx.export(
        detector.eval(),
        (points,),
        path,
        dynamo=True,
        dynamic_shapes=({0: "n"},),
        output_names=["boxes", "scores", "labels"],
        external_data=False,
        verbose=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help="mmdetection3d's configuration file")
    parser.add_argument("checkpoint", help="its trained weights")
    parser.add_argument("output", help="the ONNX file to write")
    arguments = parser.parse_args()

    oddconv.compat.install()  # before mmdetection3d imports spconv and mmcv's extension
    from mmdet3d import models
    from mmdet3d.apis import init_model

    model = init_model(arguments.config, arguments.checkpoint, device="cpu")
    parts = {name.removeprefix("pts_"): type(part) for name, part in model.named_children()}
    if parts.get("middle_encoder") is not models.SparseEncoder:
        parser.error("this recipe needs a SparseEncoder as the middle encoder")
    if type(model) is models.CenterPoint:
        export(CenterPoint(model), torch.rand(100, model.pts_middle_encoder.in_channels), arguments.output)
    elif isinstance(model, models.VoxelNet) and parts["bbox_head"] is models.Anchor3DHead:
        export(Second(model), torch.rand(100, model.middle_encoder.in_channels), arguments.output)
    else:
        parser.error("this recipe needs a CenterPoint, or a VoxelNet with an Anchor3DHead")


if __name__ == "__main__":
    main()
