"""The `DepthwiseConvTranspose` node: a transposed convolution with a group for each input channel.

`oddconv build` lowers it only if the graph does not fix the weight's shape.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace

import onnx_ir as ir

from oddconv.base.checks import Array, Attribute, Shape
from oddconv.base.sizes import assuming, most
from oddconv.base.window import Window
from oddconv.kernels.cpu.runtime.views import View
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common, geometry, native_images
from oddconv.models.nodes.shared.common import FLOAT
from oddconv.models.nodes.shared.images import ConvStep
from oddconv.models.nodes.shared.inference import axis_of, with_residual
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.step import expect_count
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.onnx_tools.graphs import Dims
from oddconv.models.schema import TransposedAttributes
from oddconv.ops.transposed import TRANSPOSED, TransposedProblem


def check(given: Given, attrs: TransposedAttributes) -> None:
    geometry.check_window(given, attrs, ranks=(1, 2), extra=attrs.output_padding)


def infer(given: Given, attrs: TransposedAttributes) -> Inferred:
    x = given["x"]
    weight = graphs.dims(given["weight"])
    if weight is None:
        return [(x.dtype, None)]
    kernel = graphs.fixed(weight[2:])
    size = graphs.fixed((graphs.dims(x) or ())[2:])
    out: Dims = (None,) * (len(weight) - 2)
    if kernel and size and len(kernel) == len(size):
        window, extra = geometry.transposed_window(attrs, kernel, size)
        out = window.transposed_size(size, extra)
    multiplier = graphs.size(given["weight"], 1)
    return [(x.dtype, with_residual((axis_of(x, 0), multiplier and multiplier * attrs.group, *out), given))]


def _on_two_axes(w: Window, extra: Shape) -> tuple[Window, Shape]:
    """A window and its output padding, with an axis of length 1 in front if they have only one."""
    if w.rank == 2:
        return w, extra
    return Window((1, *w.kernel), (1, *w.stride), (0, *w.pad_begin), (0, *w.pad_end), (1, *w.dilation)), (0, *extra)


class DepthwiseConvTransposeStep(ConvStep[TransposedAttributes]):
    """Runs on the 2-D kernels. An input with one spatial axis gets another in front, of length 1."""

    operator = TRANSPOSED

    def __init__(self, node: ir.Node, attrs: TransposedAttributes) -> None:
        self._axes = 3 if len(graphs.dims(graphs.operands(node)["weight"]) or ()) == 3 else 4
        super().__init__(node, attrs)

    def arranged(self, name: str, array: Array) -> Array:
        if name in ("x", "weight") and array.ndim != self._axes:
            raise ValueError(f"x and weight must both have {self._axes} axes, but {name} has the shape {array.shape}")
        return array[:, :, None] if self._axes == array.ndim == 3 else array

    def sized(self, x: Shape, weight: Shape) -> tuple[dict[str, Attribute], Shape]:
        rank = self._axes - 2
        w, extra = _on_two_axes(*geometry.transposed_window(self.attrs, weight[-rank:], x[-rank:]))
        out_shape = (x[0], weight[0] * weight[1], *w.transposed_size(x[2:], extra))
        return {**geometry.keywords(w), "output_padding": extra}, out_shape

    def check(self, problem: TransposedProblem) -> None:
        expect_count("group", self.attrs.group, problem.channels)

    def result(self, y: Array) -> Array:
        return y[:, :, 0] if self._axes == 3 else y


def lower(b: Builder, given: Given, attrs: TransposedAttributes) -> Sequence[ir.Value]:
    """Write ONNX's `ConvTranspose` in float32, the only dtype in which ONNX Runtime has it."""
    wide = {name: b.Cast(value, to=FLOAT) for name, value in given.items()}
    kept = {name: value for name, value in asdict(attrs).items() if name != "relu"}
    if attrs.auto_pad != "NOTSET":
        del kept["pads"]
    y = b.ConvTranspose(wide["x"], wide["weight"], wide.get("bias"), **kept)
    return [common.finish(b, y, wide, given["x"], relu=attrs.relu)]


def native(n: NativeNode, given: Given, attrs: TransposedAttributes) -> Sequence[ir.Value]:
    native_images.check_dtypes(given)
    weight = n.fixed_input("weight", given["weight"])
    channels, multiplier, *sides = weight.shape
    expect_count("group", attrs.group, channels)
    kernel = tuple(sides)
    rank = len(kernel)
    # Only an `output_shape` makes the padding depend on the input's size.
    fixed_size = graphs.fixed((graphs.dims(given["x"]) or ())[2:]) if attrs.output_shape else None
    x = native_images.data(n, "x", given["x"], (None, channels, *(fixed_size or [None] * rank)))
    native_images.require_filled(n, x.shape[2:])
    operands = {"x": x, "weight": weight}
    if "bias" in given:
        operands["bias"] = n.input("bias", given["bias"], (channels * multiplier,))
    ending = native_images.Ending(n, given, attrs.relu, infer(native_images.without_residual(given), attrs))
    if attrs.output_shape and not fixed_size:
        return ending.finish(_cropped(n, operands, attrs, ending))
    w, extra = geometry.transposed_window(attrs, kernel, fixed_size or (1,) * rank)
    return ending.finish(_convolved(n, operands, w, extra, ending))


def _convolved(n: NativeNode, operands: dict[str, View], w: Window, extra: Shape, ending: native_images.Ending) -> View:
    """Record the convolution on the 2-D kernels, and return its result with the node's own number of axes."""
    x = operands["x"]
    channels, multiplier = operands["weight"].shape[:2]
    with assuming():
        shape = (x.shape[0], channels * multiplier, *w.transposed_size(x.shape[2:], extra))
    for length in shape[2:]:
        n.plan.require(length > 0, f"padding {w.pad_begin + w.pad_end} crops the whole output; use less padding")
    planes = {
        name: View.dense(view.start, (*view.shape[:2], 1, view.shape[2]), view.dtype) if len(view.shape) == 3 else view
        for name, view in (operands | ending.operands(shape)).items()
    }
    w, extra = _on_two_axes(w, extra)
    out = n.call(TRANSPOSED, planes, {**geometry.keywords(w), "output_padding": extra, **ending.attributes})["out"]
    return View.dense(out.start, shape, out.dtype)


def _cropped(
    n: NativeNode, operands: dict[str, View], attrs: TransposedAttributes, ending: native_images.Ending
) -> View:
    """Record a convolution with an `output_shape` and a free input size: the largest result, and a copy of a part."""
    from oddconv.kernels.cpu.simd.packing import copy

    w = geometry.window(attrs, operands["weight"].shape[2:])
    w = replace(w, pad_begin=(0,) * w.rank, pad_end=(0,) * w.rank)
    target = geometry.output_shape(attrs, w.rank)
    with assuming():
        full = w.transposed_size(operands["x"].shape[2:], geometry.output_padding(attrs.output_padding, w.rank))
    part = _convolved(n, operands, w, tuple(max(pair) - 1 for pair in zip(w.stride, w.dilation, strict=True)), ending)
    for axis, (wanted, length) in enumerate(zip(target, full, strict=True), 2):
        message = f"output_shape {target} is too large for x, which gives at most {{}} along axis {axis}"
        n.plan.require(part.shape[axis] >= wanted, message, part.shape[axis])
        part = part.part(axis, (most(length - wanted, 0) + (attrs.auto_pad != "SAME_UPPER")) // 2, wanted)
    out = n.plan.output("cropped", part.shape, part.dtype)
    shape = (part.shape[0] * part.shape[1], *(1, *target)[-2:])
    source = View(part.start, shape, (part.steps[1], part.steps[-2], 1), part.dtype)
    copy(n.plan, out.dtype, source, View.dense(out.start, shape, out.dtype))
    return out


RECORD = NodeRecord(
    schema.DEPTHWISE_CONV_TRANSPOSE,
    check=check,
    floats=("x", "weight", "bias", "residual"),
    infer=infer,
    step=DepthwiseConvTransposeStep,
    lower=lower,
    native=native,
)
