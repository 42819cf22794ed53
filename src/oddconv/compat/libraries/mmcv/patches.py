"""What changes in `mmcv.ops` once it has loaded."""

import sys
from collections.abc import Callable
from types import ModuleType

from oddconv.compat.changes import Changes
from oddconv.compat.libraries.attention.patches import patch_attention
from oddconv.compat.libraries.mmcv import EXTENSION, callers, convolutions, point_callers, polygons, rotated_nms
from oddconv.compat.libraries.mmcv.voxel_patches import patch_voxelisers
from oddconv.compat.module import is_ours
from oddconv.torch.foreign import sparse


def patch_ops(ops: ModuleType, changes: Changes) -> None:
    """Replace the deformable functions, and where the extension is ours, the Python that calls it."""
    for owner in (ops, ops.deform_conv, ops.saconv):
        changes.set(owner, "deform_conv2d", convolutions.mmcv_deform_conv2d)
    changes.set(ops.deform_conv.DeformConv2dFunction, "apply", staticmethod(convolutions.mmcv_deform_conv2d))
    modulated = ops.modulated_deform_conv
    for owner in (ops, modulated):
        changes.set(owner, "modulated_deform_conv2d", convolutions.mmcv_modulated_deform_conv2d)
    changes.set(
        modulated.ModulatedDeformConv2dFunction, "apply", staticmethod(convolutions.mmcv_modulated_deform_conv2d)
    )
    patch_attention(ops.multi_scale_deform_attn, changes)
    for module in (ops.voxelize, ops.scatter_points):
        patch_voxelisers(module, changes)
    # Ours refuse a few layers that the compiled ones run, so those are left alone.
    if is_ours(sys.modules.get(EXTENSION)):
        _patch_callers(ops, changes)
        _patch_point_callers(changes)
        changes.set(ops.sparse_conv.SparseConvolution, "forward", sparse.mmcv_sparse_forward)
        changes.set(ops.sparse_pool.SparseMaxPool, "forward", sparse.mmcv_pool_forward)


def _patch_callers(ops: ModuleType, changes: Changes) -> None:
    for module, name, ours in (
        ("points_in_boxes", "points_in_boxes_all", callers.points_in_boxes_all),
        ("points_in_boxes", "points_in_boxes_cpu", callers.points_in_boxes_cpu),
        ("points_in_boxes", "points_in_boxes_part", callers.points_in_boxes_part),
        ("iou3d", "boxes_iou3d", callers.for_boxes_iou3d(ops.boxes_iou3d)),
        ("iou3d", "nms3d", rotated_nms.nms3d),
        ("iou3d", "nms3d_normal", rotated_nms.nms3d_normal),
        ("nms", "nms_rotated", rotated_nms.nms_rotated),
        ("nms", "batched_nms", callers.for_batched_nms(ops.batched_nms)),
        ("focal_loss", "sigmoid_focal_loss", callers.for_focal_loss(ops.sigmoid_focal_loss)),
        ("diff_iou_rotated", "diff_iou_rotated_2d", callers.for_diff_iou(ops.diff_iou_rotated_2d)),
        ("diff_iou_rotated", "diff_iou_rotated_3d", callers.for_diff_iou(ops.diff_iou_rotated_3d)),
    ):
        for owner in (ops, sys.modules[f"mmcv.ops.{module}"]):
            changes.set(owner, name, ours)
    changes.set(ops.diff_iou_rotated, "box_intersection", polygons.box_intersection)


def _patch_point_callers(changes: Changes) -> None:
    """mmcv's public functions are these classes' `apply`, so every module that has imported one follows."""
    forwards: list[tuple[str, str, Callable[..., object]]] = [
        ("furthest_point_sample", "FurthestPointSampling", point_callers.furthest_point_sample),
        ("furthest_point_sample", "FurthestPointSamplingWithDist", point_callers.furthest_point_sample_with_dist),
        ("knn", "KNN", point_callers.knn),
        ("three_nn", "ThreeNN", point_callers.three_nn),
    ]
    for module, name, ours in forwards:
        changes.set(getattr(sys.modules[f"mmcv.ops.{module}"], name), "forward", staticmethod(ours))
