"""The rotated IoU of KITTI's evaluation in OpenPCDet and mmdetection3d, and OpenPCDet's copy of it for ONCE.

The originals are `numba.cuda` kernels, which need a GPU and a Numba below 0.66, so ours always takes their place. Its
areas are exact. Theirs differ by rounding, except that two identical boxes can get an IoU of 0 or 1/3 there.
"""

import numpy as np

from oddconv.base.checks import Array
from oddconv.compat.module import Made, Module
from oddconv.ops.boxes import RECTANGLE, rows_of

MODULES = dict.fromkeys(
    [
        "mmdet3d.evaluation.functional.kitti_utils.rotate_iou",
        "pcdet.datasets.kitti.kitti_object_eval_python.rotate_iou",
        "pcdet.datasets.once.once_eval.iou_utils",
    ],
    Module(Made.ALWAYS, [f"{__name__}:rotate_iou_gpu_eval"], warn_if_late=True),
)


def _anticlockwise(name: str, rectangles: Array) -> Array:
    rows_of(name, rectangles.shape, RECTANGLE)
    return np.asarray(rectangles * np.array([1.0, 1, 1, 1, -1]))


def rotate_iou_gpu_eval(boxes: Array, query_boxes: Array, criterion: int = -1, device_id: int = 0) -> Array:
    """How much each of `boxes` [n, 5] overlaps each of `query_boxes` [k, 5]: float32 [n, k].

    Their angles run clockwise. The shared area is divided by the union if `criterion` is -1, by the query's area if it
    is 0, by the box's if it is 1, and otherwise by nothing. It runs on the CPU, whatever `device_id` is.
    """
    from oddconv.boxes import overlap  # `install` imports this file, and must stay quick

    a = _anticlockwise("boxes", boxes)
    b = _anticlockwise("query_boxes", query_boxes)
    shared = overlap(a, b)
    areas = a[:, 2:3] * a[:, 3:4]
    query_areas = b[:, 2] * b[:, 3]
    whole = areas + query_areas - shared if criterion == -1 else {0: query_areas, 1: areas}.get(criterion, 1.0)
    ratios: Array = np.divide(shared, whole, out=np.zeros(shared.shape, np.float32), where=shared > 0)
    return ratios
