"""The steps for our nodes on dense tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from oddconv.dense.views import view_dtype
from oddconv.kernels import keys
from oddconv.models import geometry, graphs, nodes
from oddconv.models.runner.step import Convolution, NodeStep, expect_count
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.checks import Array, Shape, shape_of
from oddconv.ops.deform import DeformProblem
from oddconv.ops.memory import channels_to_end, channels_to_front, is_channels_last
from oddconv.ops.transposed import TransposedProblem
from oddconv.ops.window import Window


class _Image(Convolution):
    """A convolution that can write either memory order."""

    def __init__(self, node: ir.Node) -> None:
        super().__init__(node)
        self._order = _wants_channels_last(node.outputs[0])
        if self._order is None and not graphs.operands(node)["x"].is_graph_input():
            self._order = False

    def channels_last(self, x: Array) -> bool:
        """A result that only the caller reads keeps the order of the caller's input."""
        return is_channels_last(x) if self._order is None else self._order


def _wants_channels_last(value: ir.Value) -> bool | None:
    """True if only deformable nodes sample a value, since they read whole pixels. None if no node reads it."""
    uses = [use for use in value.uses() if not use.node.outputs[0].is_graph_output()]
    samples = [graphs.is_ours(node, nodes.DEFORM_CONV, nodes.DEFORM_AGGREGATE) and index == 0 for node, index in uses]
    return all(samples) if uses else None


class DeformConv(_Image):
    key = keys.DEFORM

    def describe(self, operands: dict[str, Array], dtype: str, relu: bool) -> DeformProblem:
        x, weight, attrs = operands["x"], operands["weight"], self.attrs
        if x.ndim != weight.ndim or x.ndim < 3:
            raise ValueError(f"x must be (N, C, *size) with as many axes as the weight {weight.shape}, got {x.shape}")
        window = geometry.conv_window(attrs, weight.shape[2:], x.shape[2:])
        offset, mask = self._unpacked_shapes(operands["offset"].shape, shape_of(operands.get("mask")), window)
        problem = DeformProblem.of(
            *(x.shape, offset, weight.shape, shape_of(operands.get("bias")), mask),
            **geometry.keywords(window),
            dtype=dtype,
            channels_last=self.channels_last(x),
            border=attrs["border"],
            relu=relu,
        )
        expect_count("group", attrs["group"], problem.groups)
        expect_count("offset_group", attrs["offset_group"], problem.offset_groups)
        return problem

    def _unpacked_shapes(self, offset: Shape, mask: Shape | None, window: Window) -> tuple[Shape, Shape | None]:
        if self.attrs["offset_layout"] == "pairs":
            return offset, mask
        points, rank = self.attrs["offset_group"] * window.taps, window.rank
        if offset[1:2] != (points * (rank + 1),):
            raise ValueError(
                f"the offsets and the mask together must have {points * (rank + 1)} channels ({rank + 1} for each of "
                f"{window.taps} taps in {self.attrs['offset_group']} offset groups), got the shape {offset}"
            )
        return (offset[0], points * rank, *offset[2:]), (offset[0], points, *offset[2:])

    def arrange(self, operands: dict[str, Array]) -> dict[str, Array]:
        layout = self.attrs["offset_layout"]
        if layout != "pairs" and "offset" in operands:
            batch, channels, *size = operands["offset"].shape
            points = channels // (len(size) + 1)
            offset, operands["mask"] = operands["offset"][:, :-points], operands["offset"][:, -points:]
            if layout == "planes_mask":
                offset = offset.reshape(batch, len(size), points, *size)[:, ::-1].swapaxes(1, 2)
            operands["offset"] = offset
        if self.attrs["mask_sigmoid"] and "mask" in operands:
            operands["mask"] = _sigmoid(operands["mask"])
        return operands


def _sigmoid(logits: Array) -> Array:
    """By way of tanh, which cannot overflow."""
    out: Array = np.multiply(logits, 0.5, dtype=np.promote_types(logits.dtype, np.float32))
    np.tanh(out, out=out)
    out *= 0.5
    out += 0.5
    return out


class DeformAggregate(_Image):
    key = keys.AGGREGATE

    def describe(self, operands: dict[str, Array], dtype: str, relu: bool) -> AggregateProblem:
        attrs, arranged = self.attrs, self.arrange(operands)
        problem = AggregateProblem.of(
            *(arranged[name].shape for name in ("x", "offset", "mask")),
            kernel_size=attrs["kernel_shape"],
            **geometry.keywords(geometry.window(attrs, attrs["kernel_shape"])),
            offset_scale=attrs["offset_scale"],
            remove_center=bool(attrs["remove_center"]),
            dtype=dtype,
            channels_last=bool(attrs["channels_last"]) or self.channels_last(arranged["x"]),
        )
        expect_count("group", attrs["group"], problem.offset_groups)
        return problem

    def arrange(self, operands: dict[str, Array]) -> dict[str, Array]:
        if not self.attrs["channels_last"]:
            return operands
        return {name: channels_to_front(array) if array.ndim == 4 else array for name, array in operands.items()}

    def result(self, y: Array) -> Array:
        return channels_to_end(y) if self.attrs["channels_last"] else y


class DepthwiseConvTranspose(_Image):
    """One spatial axis runs as two, the first of length 1."""

    key = keys.TRANSPOSED

    def __init__(self, node: ir.Node) -> None:
        self._flat = len(graphs.dims(graphs.operands(node)["weight"]) or ()) == 3
        super().__init__(node)

    def describe(self, operands: dict[str, Array], dtype: str, relu: bool) -> TransposedProblem:
        x, weight = operands["x"], operands["weight"]
        if not x.ndim == weight.ndim == 4 - self._flat:
            raise ValueError(f"x and weight must both have {4 - self._flat} axes, got {x.shape} and {weight.shape}")
        w, extra = geometry.transposed_window(self.attrs, weight.shape[2:], x.shape[2:])
        if self._flat:
            w = Window((1, *w.kernel), (1, *w.stride), (0, *w.pad_begin), (0, *w.pad_end), (1, *w.dilation))
            x, weight, extra = x[:, :, None], weight[:, :, None], (0, *extra)
        problem = TransposedProblem.of(
            *(x.shape, weight.shape, shape_of(operands.get("bias"))),
            **geometry.keywords(w),
            output_padding=extra,
            dtype=dtype,
            channels_last=self.channels_last(x),
            relu=relu,
        )
        expect_count("group", self.attrs["group"], problem.channels)
        return problem

    def arrange(self, operands: dict[str, Array]) -> dict[str, Array]:
        if not self._flat:
            return operands
        return {name: array if name == "bias" else array[:, :, None] for name, array in operands.items()}

    def result(self, y: Array) -> Array:
        return y[:, :, 0] if self._flat else y

    def out_shape(self, problem: Any) -> Shape:
        shape: Shape = problem.out_shape
        return shape[:2] + shape[3:] if self._flat else shape


class ViewDtype(NodeStep):
    fresh = False

    def run(self, *arrays: Array) -> Sequence[Array]:
        return (view_dtype(np.asarray(arrays[0], order="C"), ir.DataType(self.attrs["to"]).numpy()),)
