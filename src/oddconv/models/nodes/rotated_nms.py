"""The `RotatedNMS` node: greedy non-maximum suppression in each of several lists of rotated rectangles.

boxes [lists, n, 5], each list by falling score -> kept [lists, n], bool. Sorting is left to standard nodes.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.dispatch.caller import Caller
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.rectangles import check_shape, rectangles, shared_areas
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.nodes.shared.suppression import Circles, survivors
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import Attributes
from oddconv.ops.boxes import NMS, RECTANGLE, BoxProblem


def _threshold(given: Given) -> float:
    """It is an input, since an attribute would round it to float32."""
    known = graphs.constant(given["threshold"])
    if known is None or known.size != 1:
        raise ValueError("threshold must be a constant of one element")
    return BoxProblem.of_nms((0, 5), threshold=float(known.item()), dtype="float64").threshold


def infer(given: Given, attrs: Attributes) -> Inferred:
    boxes = given["boxes"]
    check_shape("boxes", boxes, "lists", "n")
    _threshold(given)
    return [(ir.DataType.BOOL, (axis_of(boxes, 0), axis_of(boxes, 1)))]


class RotatedNMSStep(NodeStep[Attributes]):
    _call = Caller(NMS)

    def run(self, *arrays: Array) -> Sequence[Array]:
        boxes, threshold = arrays
        if boxes.shape[2:] != (5,):
            raise ValueError(f"boxes must have shape (lists, n, 5), as ({RECTANGLE}), got {boxes.shape}")
        kept = np.empty(boxes.shape[:2], bool)
        for index in range(len(kept) if kept.size else 0):
            kept[index] = self._call({"boxes": boxes[index]}, {"threshold": float(threshold.item())})
        return (kept,)


def lower(b: Builder, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    threshold = np.float64(_threshold(given))
    every = rectangles(b, b.Flatten(given["boxes"], axis=2))
    shape = b.Shape(given["boxes"], end=2)

    def excess(b: Builder, earlier: ir.Value, later: ir.Value) -> ir.Value:
        """By how much the intersection exceeds the threshold's share of the union."""
        first, second = every.take(b, earlier), every.take(b, later)
        shared = shared_areas(b, first, second)
        both = b.Mul(np.float64(4), b.Add(first.quarter_areas(b), second.quarter_areas(b)))
        return b.Sub(shared, b.Mul(threshold, b.Sub(both, shared)))

    circles = Circles(*(b.Reshape(part, shape, allowzero=1) for part in every.circles(b)))
    return [survivors(b, circles, excess, [0.0])]


def native(n: NativeNode, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    from oddconv.kernels.cpu.nms import nms_plan

    boxes = n.input("boxes", given["boxes"], (None, None, 5))
    threshold = n.plan.constant(np.array([_threshold(given)]))
    arguments = {"boxes": boxes.start, "lists": boxes.shape[0], "length": boxes.shape[1], "threshold": threshold.start}
    return n.finish(n.include(nms_plan(boxes.dtype), arguments)["kept"])


RECORD = NodeRecord(
    schema.ROTATED_NMS, floats=("boxes", "threshold"), infer=infer, step=RotatedNMSStep, lower=lower, native=native
)
