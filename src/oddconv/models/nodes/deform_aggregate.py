"""The `DeformAggregate` node: DCNv3's masked sum of samples, which has no weights."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.base.checks import Array, Attribute
from oddconv.base.memory import channels_to_end, channels_to_front
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common, geometry
from oddconv.models.nodes.shared.common import FLOAT, lengths, reshape
from oddconv.models.nodes.shared.images import ImageStep
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.interpolation import origins, sample
from oddconv.models.nodes.shared.step import expect_count
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import AggregateAttributes
from oddconv.ops.aggregate import AGGREGATE, AggregateProblem


def check(given: Given, attrs: AggregateAttributes) -> None:
    geometry.check_window(given, attrs, ranks=(2,))


def infer(given: Given, attrs: AggregateAttributes) -> Inferred:
    x = given["x"]
    from_x = (0, 3 if attrs.channels_last else 1)
    return [(x.dtype, tuple(axis_of(x if axis in from_x else given["offset"], axis) for axis in range(4)))]


class DeformAggregateStep(ImageStep[AggregateAttributes]):
    operator = AGGREGATE

    def __init__(self, node: ir.Node, attrs: AggregateAttributes) -> None:
        super().__init__(node, attrs)
        self._attributes: dict[str, Attribute] = {
            **geometry.keywords(geometry.window(attrs, attrs.kernel_shape)),
            **({"channels_last": True} if attrs.channels_last else self._order),
            "kernel_size": tuple(attrs.kernel_shape),
            "offset_scale": attrs.offset_scale,
            "remove_center": bool(attrs.remove_center),
        }

    def arranged(self, name: str, array: Array) -> Array:
        return channels_to_front(array) if self.attrs.channels_last and array.ndim == 4 else array

    def attributes(self, operands: dict[str, Array]) -> dict[str, Attribute]:
        return self._attributes

    def check(self, problem: AggregateProblem) -> None:
        expect_count("group", self.attrs.group, problem.offset_groups)

    def result(self, y: Array) -> Array:
        return channels_to_end(y) if self.attrs.channels_last else y


def lower(b: Builder, given: Given, attrs: AggregateAttributes) -> Sequence[ir.Value]:
    """Compute every sampling position, sample with the mask applied, and sum over each group's points."""
    wide = common.widened(b, given, "x", *given)
    x, offset, mask = (b.Transpose(v, perm=[0, 3, 1, 2]) if attrs.channels_last else v for v in wide.values())
    x.type = wide["x"].type
    w = geometry.window(attrs, attrs.kernel_shape)
    p = AggregateProblem(0, 0, (), attrs.group, w, attrs.offset_scale, bool(attrs.remove_center), "")
    batch, channels = lengths(b, x, 2)
    out = lengths(b, offset, 4)[2:]
    lead = (batch, p.offset_groups, p.points)
    offset = reshape(b, offset, *lead, 2, *out)
    positions = []
    for axis, (centre, spread) in enumerate(zip(p.centre(), p.spread().T, strict=True)):
        moved = b.Add(b.Gather(offset, 1 - axis, axis=3), b.like(common.along(spread, 0, 3), x))
        centres = b.Cast(b.Add(origins(b, out, w, axis), int(centre)), to=int(x.dtype or FLOAT))
        positions.append(b.Add(centres, b.Mul(moved, b.like(p.offset_scale, x))))
    rows = sample(b, x, p.offset_groups, positions, reshape(b, mask, *lead, *out), "zeros")
    y = b.ReduceSum(rows, [2], keepdims=0)  # [N, G, oH, oW, c]
    if attrs.channels_last:
        y = reshape(b, b.Transpose(y, perm=[0, 2, 3, 1, 4]), batch, *out, channels)
    else:
        y = reshape(b, b.Transpose(y, perm=[0, 1, 4, 2, 3]), batch, channels, *out)
    return [common.finish(b, y, wide, given["x"])]


RECORD = NodeRecord(
    schema.DEFORM_AGGREGATE,
    check=check,
    floats=("x", "offset", "mask"),
    infer=infer,
    step=DeformAggregateStep,
    lower=lower,
)
