"""The steps for our nodes on dense tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array, Shape
from oddconv.base.memory import channels_to_end, channels_to_front
from oddconv.base.window import Window
from oddconv.dense.views import view_dtype
from oddconv.models import geometry, schema
from oddconv.models.onnx_tools import graphs
from oddconv.models.runner.step import Convolution, NodeStep, expect_count
from oddconv.ops.aggregate import AGGREGATE, AggregateProblem
from oddconv.ops.attention import ATTENTION
from oddconv.ops.deform import DEFORM, DeformProblem
from oddconv.ops.transposed import TRANSPOSED, TransposedProblem


class _Image(Convolution):
    """A convolution that can write either memory order."""

    def __init__(self, node: ir.Node) -> None:
        super().__init__(node)
        order = _wants_channels_last(node.outputs[0])
        # A result that only the caller reads keeps the order of the caller's input.
        follows_input = order is None and graphs.operands(node)["x"].is_graph_input()
        self._order = {} if follows_input else {"channels_last": bool(order)}
        self._latest: tuple[object, dict[str, Any], Shape] = (None, {}, ())

    def sized(self, x: Shape, weight: Shape) -> tuple[dict[str, Any], Shape]:
        """The attributes and the result's shape, since padding may follow from the size."""
        raise NotImplementedError

    def _for_sizes(self, operands: dict[str, Any]) -> tuple[object, dict[str, Any], Shape]:
        shapes, latest = (operands["x"].shape, operands["weight"].shape), self._latest
        if latest[0] != shapes:
            attributes, out_shape = self.sized(*shapes)
            latest = self._latest = shapes, {**attributes, **self._order, "relu": bool(self.attrs["relu"])}, out_shape
        return latest

    def attributes(self, operands: dict[str, Any]) -> dict[str, Any]:
        return self._for_sizes(operands)[1]

    def out_shape(self, operands: dict[str, Any], attributes: dict[str, Any]) -> Shape:
        return self._for_sizes(operands)[2]


def _wants_channels_last(value: ir.Value) -> bool | None:
    """True if only deformable nodes sample a value, since they read whole pixels. None if no node reads it."""
    uses = [use for use in value.uses() if not use.node.outputs[0].is_graph_output()]
    samples = [graphs.is_ours(node, schema.DEFORM_CONV, schema.DEFORM_AGGREGATE) and index == 0 for node, index in uses]
    return all(samples) if uses else None


class DeformConv(_Image):
    operator = DEFORM

    def sized(self, x: Shape, weight: Shape) -> tuple[dict[str, Any], Shape]:
        if len(x) != len(weight) or len(x) < 3:
            raise ValueError(f"x must be (N, C, *size) with as many axes as the weight {weight}, got {x}")
        window = geometry.conv_window(self.attrs, weight[2:], x[2:])
        settings = {"border": self.attrs["border"], "split_offset": self.attrs["offset_layout"] == "planes_mask"}
        return geometry.keywords(window) | settings, (x[0], weight[0], *window.output_size(x[2:]))

    def attributes(self, operands: dict[str, Any]) -> dict[str, Any]:
        attributes = super().attributes(operands)
        if self.attrs["offset_layout"] != "pairs":
            operands["offset"], operands["mask"] = self._unpacked(operands["offset"], operands["weight"].shape[2:])
        if self.attrs["mask_sigmoid"] and "mask" in operands:
            operands["mask"] = _sigmoid(operands["mask"])
        return attributes

    def _unpacked(self, packed: Array, kernel: Shape) -> tuple[Array, Array]:
        groups, taps, rank = self.attrs["offset_group"], math.prod(kernel), len(kernel)
        points = groups * taps
        if packed.shape[1:2] != (points * (rank + 1),):
            raise ValueError(
                f"the offsets and the mask together must have {points * (rank + 1)} channels ({rank + 1} for each of "
                f"{taps} taps in {groups} offset groups), got the shape {packed.shape}"
            )
        offset = packed[:, :-points]
        if self.attrs["offset_layout"] == "planes_mask":
            offset = offset.reshape(len(packed), rank, points, *packed.shape[2:])[:, ::-1].swapaxes(1, 2)
        return offset, packed[:, -points:]

    def check(self, problem: DeformProblem) -> None:
        expect_count("group", self.attrs["group"], problem.groups)
        expect_count("offset_group", self.attrs["offset_group"], problem.offset_groups)


def _sigmoid(logits: Array) -> Array:
    """By way of tanh, which cannot overflow."""
    out: Array = np.multiply(logits, 0.5, dtype=np.promote_types(logits.dtype, np.float32))
    np.tanh(out, out=out)
    out *= 0.5
    out += 0.5
    return out


class DeformAggregate(_Image):
    operator = AGGREGATE

    def __init__(self, node: ir.Node) -> None:
        super().__init__(node)
        attrs = self.attrs
        self._attributes = {
            **geometry.keywords(geometry.window(attrs, attrs["kernel_shape"])),
            **({"channels_last": True} if attrs["channels_last"] else self._order),
            "kernel_size": tuple(attrs["kernel_shape"]),
            "offset_scale": attrs["offset_scale"],
            "remove_center": bool(attrs["remove_center"]),
        }

    def arranged(self, name: str, array: Array) -> Array:
        return channels_to_front(array) if self.attrs["channels_last"] and array.ndim == 4 else array

    def attributes(self, operands: dict[str, Any]) -> dict[str, Any]:
        return self._attributes

    def check(self, problem: AggregateProblem) -> None:
        expect_count("group", self.attrs["group"], problem.offset_groups)

    def result(self, y: Array) -> Array:
        return channels_to_end(y) if self.attrs["channels_last"] else y


class DeformAttention(Convolution):
    operator = ATTENTION

    def attributes(self, operands: dict[str, Any]) -> dict[str, Any]:
        return {}


class DepthwiseConvTranspose(_Image):
    """One spatial axis runs as two, the first of length 1."""

    operator = TRANSPOSED

    def __init__(self, node: ir.Node) -> None:
        self._axes = 3 if len(graphs.dims(graphs.operands(node)["weight"]) or ()) == 3 else 4
        super().__init__(node)

    def arranged(self, name: str, array: Array) -> Array:
        if name in ("x", "weight") and array.ndim != self._axes:
            raise ValueError(f"x and weight must both have {self._axes} axes, but {name} has the shape {array.shape}")
        return array[:, :, None] if self._axes == array.ndim == 3 else array

    def sized(self, x: Shape, weight: Shape) -> tuple[dict[str, Any], Shape]:
        rank = self._axes - 2
        w, extra = geometry.transposed_window(self.attrs, weight[-rank:], x[-rank:])
        if rank == 1:
            w = Window((1, *w.kernel), (1, *w.stride), (0, *w.pad_begin), (0, *w.pad_end), (1, *w.dilation))
            extra = (0, *extra)
        out_shape = (x[0], weight[0] * weight[1], *w.transposed_size(x[2:], extra))
        return {**geometry.keywords(w), "output_padding": extra}, out_shape

    def check(self, problem: TransposedProblem) -> None:
        expect_count("group", self.attrs["group"], problem.channels)

    def result(self, y: Array) -> Array:
        return y[:, :, 0] if self._axes == 3 else y


class ViewDtype(NodeStep):
    fresh = False

    def run(self, *arrays: Array) -> Sequence[Array]:
        return (view_dtype(np.asarray(arrays[0], order="C"), ir.DataType(self.attrs["to"]).numpy()),)
