"""The `DeformConv` node: a deformable convolution in one to three axes.

It is lowered to ONNX's `DeformConv` where the installed ONNX Runtime has one that can express it. Otherwise it is
written out: the position of every tap, a `Gather` for each corner, and a `MatMul`. `oddconv build` lowers it only
if the graph does not fix the weight's shape.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array, Attribute, Shape
from oddconv.base.sizes import assuming, equal, least
from oddconv.base.window import Window
from oddconv.kernels.cpu.runtime.views import View
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common, geometry, native_images
from oddconv.models.nodes.shared.common import FLOAT, lengths, reshape
from oddconv.models.nodes.shared.images import ConvStep
from oddconv.models.nodes.shared.inference import axis_of, with_residual
from oddconv.models.nodes.shared.interpolation import origins, sample
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.step import expect_count
from oddconv.models.onnx_tools import graphs, runtime
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import DeformConvAttributes
from oddconv.ops.deform import DEFORM, DeformProblem

_END = 2**62


def check(given: Given, attrs: DeformConvAttributes) -> None:
    geometry.check_window(given, attrs, ranks=(1, 2, 3))
    if attrs.offset_layout != "pairs" and "mask" in given:
        raise ValueError(f"offset_layout {attrs.offset_layout!r} holds the mask, so it takes no mask input")


def infer(given: Given, attrs: DeformConvAttributes) -> Inferred:
    x = given["x"]
    offset = graphs.dims(given["offset"])
    weight = graphs.dims(given["weight"])
    if weight is None:
        return [(x.dtype, None)]
    size = offset[2:] if offset is not None and len(offset) == len(weight) else (None,) * (len(weight) - 2)
    return [(x.dtype, with_residual((axis_of(x, 0), axis_of(given["weight"], 0), *size), given))]


class DeformConvStep(ConvStep[DeformConvAttributes]):
    operator = DEFORM

    def sized(self, x: Shape, weight: Shape) -> tuple[dict[str, Attribute], Shape]:
        if len(x) != len(weight) or len(x) < 3:
            raise ValueError(f"x must be (N, C, *size) with as many axes as the weight {weight}, got {x}")
        window = geometry.conv_window(self.attrs, weight[2:], x[2:])
        settings = {"border": self.attrs.border, "split_offset": self.attrs.offset_layout == "planes_mask"}
        return geometry.keywords(window) | settings, (x[0], weight[0], *window.output_size(x[2:]))

    def attributes(self, operands: dict[str, Array]) -> dict[str, Attribute]:
        attributes = super().attributes(operands)
        if self.attrs.offset_layout != "pairs":
            operands["offset"], operands["mask"] = self._unpacked(operands["offset"], operands["weight"].shape[2:])
        if self.attrs.mask_sigmoid and "mask" in operands:
            from oddconv.kernels.cpu.simd.sigmoid import sigmoid  # which needs Numba

            operands["mask"] = sigmoid(operands["mask"])
        return attributes

    def _unpacked(self, packed: Array, kernel: Shape) -> tuple[Array, Array]:
        """Split an input that packs offsets and mask along its channels into (offset, mask)."""
        groups = self.attrs.offset_group
        taps = math.prod(kernel)
        rank = len(kernel)
        points = groups * taps
        if packed.shape[1:2] != (points * (rank + 1),):
            raise ValueError(
                f"the offsets and the mask together must have {points * (rank + 1)} channels ({rank + 1} for each of "
                f"{taps} taps in {groups} offset groups), got the shape {packed.shape}"
            )
        offset = packed[:, :-points]
        if self.attrs.offset_layout == "planes_mask":
            offset = offset.reshape(len(packed), rank, points, *packed.shape[2:])[:, ::-1].swapaxes(1, 2)
        return offset, packed[:, -points:]

    def check(self, problem: DeformProblem) -> None:
        expect_count("group", self.attrs.group, problem.groups)
        expect_count("offset_group", self.attrs.offset_group, problem.offset_groups)


def lower(b: Builder, given: Given, attrs: DeformConvAttributes) -> Sequence[ir.Value]:
    wide = common.widened(b, given, "x", *given)
    weight = graphs.dims(given["weight"]) or ()
    kernel = attrs.kernel_shape or graphs.fixed(weight[2:])
    rank = len(kernel or weight[2:] or attrs.strides or "hw")
    offset, mask = _unpacked(b, wide, attrs, rank)
    expressible = rank == 2 and attrs.border == "zeros" and not geometry.is_same(attrs)
    if expressible and ("", "DeformConv") in runtime.kernels():
        window = geometry.window(attrs, kernel or (1, 1))
        inputs = (wide["x"], wide["weight"], offset, wide.get("bias"), mask)
        y = b.DeformConv(
            *inputs, kernel_shape=kernel, **_spelt(window), group=attrs.group, offset_group=attrs.offset_group
        )
    elif kernel:
        y = _written_out(b, wide, offset, mask, attrs, geometry.window(attrs, kernel))
    else:
        raise ValueError("its kernel size must be fixed, by kernel_shape or by the weight's shape")
    return [common.finish(b, y, wide, given["x"], relu=attrs.relu)]


def _spelt(window: Window) -> dict[str, Attribute]:
    """A window as ONNX's attributes."""
    return {"strides": window.stride, "pads": window.pad_begin + window.pad_end, "dilations": window.dilation}


def _unpacked(b: Builder, wide: Given, attrs: DeformConvAttributes, rank: int) -> tuple[ir.Value, ir.Value | None]:
    """The offsets and the mask as ONNX's `DeformConv` takes them."""
    offset = wide["offset"]
    mask = wide.get("mask")
    if attrs.offset_layout != "pairs":
        batch, channels, *size = lengths(b, offset, rank + 2)
        points = b.Div(channels, [rank + 1])
        split = b.Mul(points, [rank])
        packed = offset
        offset = b.Slice(packed, [0], split, [1])
        mask = b.Slice(packed, split, [_END], [1])
        if attrs.offset_layout == "planes_mask":
            planes = b.Gather(reshape(b, offset, batch, rank, points, *size), np.arange(rank)[::-1], axis=1)
            offset = reshape(b, b.Transpose(planes, perm=[0, 2, 1, *range(3, rank + 3)]), batch, split, *size)
    return offset, b.Sigmoid(mask) if mask is not None and attrs.mask_sigmoid else mask


def _written_out(
    b: Builder, wide: Given, offset: ir.Value, mask: ir.Value | None, attrs: DeformConvAttributes, w: Window
) -> ir.Value:
    """The convolution without ONNX's `DeformConv`: sample into columns, as im2col does, and multiply by the weight."""
    x = wide["x"]
    groups = attrs.group
    rank = w.rank
    batch, channels, *size = lengths(b, x, rank + 2)
    out = lengths(b, offset, rank + 2)[2:]
    out_channels = lengths(b, wide["weight"], 1)[0]
    lead = (batch, attrs.offset_group, w.taps)
    offset = reshape(b, offset, *lead, rank, *out)
    positions = []
    for axis, taps in enumerate(w.displacements().T):
        regular = b.Add(origins(b, out, w, axis), common.along(taps, 0, rank + 1))
        if geometry.is_same(attrs):
            regular = b.Sub(regular, _same_padding(b, size[axis], out[axis], w, axis, attrs.auto_pad))
        positions.append(b.Add(b.Cast(regular, to=int(x.dtype or FLOAT)), b.Gather(offset, axis, axis=3)))
    rows = sample(b, x, lead[1], positions, mask and reshape(b, mask, *lead, *out), attrs.border)
    rows = b.Transpose(rows, perm=[0, 1, rank + 3, *range(2, rank + 3)])  # [N, G, c, taps, *out]
    depth = b.Mul(b.Div(channels, [groups]), [w.taps])
    filters = reshape(b, wide["weight"], groups, b.Div(out_channels, [groups]), depth)
    y = b.MatMul(filters, reshape(b, rows, batch, groups, depth, common.product(b, out)))
    y = reshape(b, y, batch, out_channels, *out)
    return b.Add(y, b.Reshape(wide["bias"], [-1, *[1] * rank])) if "bias" in wide else y


def _same_padding(b: Builder, size: ir.Value, out: ir.Value, w: Window, axis: int, mode: str) -> ir.Value:
    """The padding before one axis under a SAME `auto_pad`, computed at run time."""
    total = b.Sub(b.Add(b.Mul(out, w.stride[axis]), w.span[axis] - w.stride[axis]), size)
    return b.Div(b.Add(b.Max(total, 0), int(mode == "SAME_LOWER")), 2)


def native(n: NativeNode, given: Given, attrs: DeformConvAttributes) -> Sequence[ir.Value]:
    native_images.check_dtypes(given)
    weight = n.fixed_input("weight", given["weight"])
    w = geometry.window(attrs, weight.shape[2:])
    x = native_images.data(n, "x", given["x"], (None, weight.shape[1] * attrs.group, *[None] * w.rank))
    size = x.shape[2:]
    native_images.require_filled(n, size)
    if geometry.is_same(attrs):
        out_size = tuple(-(-length // stride) for length, stride in zip(size, w.stride, strict=True))
    else:
        out_size = native_images.output_size(n, w, size)
    out = n.plan.output("out", (x.shape[0], weight.shape[0], *out_size), x.dtype)
    ending = native_images.Ending(n, given, attrs.relu, infer(native_images.without_residual(given), attrs))
    fixed = {"x": x, "weight": weight}
    if "bias" in given:
        fixed["bias"] = n.input("bias", given["bias"], weight.shape[:1])
    by_pixel = _native_offsets(n, given, attrs, w, out.shape) | ending.operands(out.shape)
    settings = {"border": attrs.border, "split_offset": attrs.offset_layout == "planes_mask", **ending.attributes}
    for applies, padded in _paddings(attrs, w, size):
        with n.plan.when(applies):
            with assuming():
                same_size = padded.output_size(size)
            operands = fixed | {name: _sized(view, same_size) for name, view in by_pixel.items()}
            n.call(DEFORM, operands, geometry.keywords(padded) | settings, into={"out": out})
    return ending.finish(out)


def _native_offsets(n: NativeNode, given: Given, attrs: DeformConvAttributes, w: Window, out: Shape) -> dict[str, View]:
    """The operands `offset` and `mask`, for a result of the shape `out`. Packed ones are views of their input."""
    batch, _, *size = out
    points = attrs.offset_group * w.taps
    packed = attrs.offset_layout != "pairs"
    both = native_images.data(n, "offset", given["offset"], (batch, points * (w.rank + packed), *size))
    views = {"offset": both.part(1, 0, points * w.rank)}
    if attrs.offset_layout == "planes_mask":
        views["offset"] = views["offset"].split(1, w.rank).flip(1).transpose(0, 2, 1, *range(3, w.rank + 3))
    if packed:
        views["mask"] = both.part(1, points * w.rank, points)
    elif "mask" in given:
        views["mask"] = native_images.data(n, "mask", given["mask"], (batch, points, *size))
    if attrs.mask_sigmoid and "mask" in views:
        from oddconv.kernels.cpu.simd import sigmoid

        logits = views["mask"]
        views["mask"] = n.plan.temporary(logits.shape, logits.dtype)
        sigmoid.record(n.plan, logits, views["mask"])
    return views


def _paddings(attrs: DeformConvAttributes, w: Window, size: Shape) -> Iterator[tuple[int, Window]]:
    """Each window that the node may have, after the condition on the input's size under which it has it.

    SAME padding depends only on how many inputs lie under the last window, which is at most its stride and its span.
    """
    counts = map(min, w.stride, w.span) if geometry.is_same(attrs) else [1] * w.rank
    choices = [range(1, count + 1) for count in counts]
    for covered in itertools.product(*choices):
        applies = 1
        for length, stride, choice, count in zip(size, w.stride, choices, covered, strict=True):
            if len(choice) > 1:
                applies &= equal(least((length - 1) % stride + 1, len(choice)), count)
        if applies != 0:
            yield applies, geometry.conv_window(attrs, w.kernel, covered)


def _sized(view: View, size: Shape) -> View:
    """A view whose trailing, contiguous axes have these formulas for their sizes, which have the same values."""
    rank = len(size)
    dense = View.dense(view.start, (*view.shape[:-rank], *size), view.dtype)
    return dense if view.is_dense() else replace(dense, steps=(*view.steps[:-rank], *dense.steps[-rank:]))


RECORD = NodeRecord(
    schema.DEFORM_CONV,
    check=check,
    floats=("x", "weight", "offset", "bias", "mask", "residual"),
    infer=infer,
    step=DeformConvStep,
    lower=lower,
    native=native,
)
