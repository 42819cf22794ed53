"""The `DeformAggregate` node: DCNv3's masked sum of samples, which has no weights.

`oddconv build` lowers it only if the graph does not fix the number of channels.
"""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.base.checks import Array, Attribute
from oddconv.base.memory import channels_to_end, channels_to_front
from oddconv.kernels.cpu.runtime.views import View
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common, geometry, native_images
from oddconv.models.nodes.shared.common import FLOAT, lengths, reshape
from oddconv.models.nodes.shared.images import ImageStep
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.interpolation import origins, sample
from oddconv.models.nodes.shared.native import NativeNode, NoNativeForm
from oddconv.models.nodes.shared.step import expect_count
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import AggregateAttributes
from oddconv.ops.aggregate import AGGREGATE, AggregateProblem


def check(given: Given, attrs: AggregateAttributes) -> None:
    geometry.check_window(given, attrs, ranks=(2,))


def infer(given: Given, attrs: AggregateAttributes) -> Inferred:
    x = given["x"]
    from_x = (0, 3 if attrs.channels_last else 1)
    return [(x.dtype, tuple(axis_of(x if axis in from_x else given["offset"], axis) for axis in range(4)))]


def _keywords(attrs: AggregateAttributes) -> dict[str, Attribute]:
    """The operator's attributes, but for the result's memory order."""
    return {
        **geometry.keywords(geometry.window(attrs, attrs.kernel_shape)),
        "kernel_size": tuple(attrs.kernel_shape),
        "offset_scale": attrs.offset_scale,
        "remove_center": bool(attrs.remove_center),
    }


class DeformAggregateStep(ImageStep[AggregateAttributes]):
    operator = AGGREGATE

    def __init__(self, node: ir.Node, attrs: AggregateAttributes) -> None:
        super().__init__(node, attrs)
        self._attributes = _keywords(attrs) | ({"channels_last": True} if attrs.channels_last else self._order)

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


def native(n: NativeNode, given: Given, attrs: AggregateAttributes) -> Sequence[ir.Value]:
    channels = graphs.size(given["x"], 3 if attrs.channels_last else 1)
    if channels is None:
        raise NoNativeForm("the channels of its x must be fixed in the graph; declare them in the value_info")
    native_images.check_dtypes(given)

    def image(name: str, batch: int | None, depth: int, *size: int | None) -> View:
        """An input as [N, C, H, W], whatever its order in memory."""
        if attrs.channels_last:
            return native_images.data(n, name, given[name], (batch, *size, depth)).transpose(0, 3, 1, 2)
        return native_images.data(n, name, given[name], (batch, depth, *size))

    x = image("x", None, channels, None, None)
    w = geometry.window(attrs, attrs.kernel_shape)
    native_images.require_filled(n, x.shape[2:])
    out_size = native_images.output_size(n, w, x.shape[2:])
    points = attrs.group * (w.taps - attrs.remove_center)
    operands = {
        "x": x,
        "offset": image("offset", x.shape[0], 2 * points, *out_size),
        "mask": image("mask", x.shape[0], points, *out_size),
    }
    return n.finish(n.call(AGGREGATE, operands, _keywords(attrs) | {"channels_last": bool(attrs.channels_last)})["out"])


RECORD = NodeRecord(
    schema.DEFORM_AGGREGATE,
    check=check,
    floats=("x", "offset", "mask"),
    infer=infer,
    step=DeformAggregateStep,
    lower=lower,
    native=native,
)
