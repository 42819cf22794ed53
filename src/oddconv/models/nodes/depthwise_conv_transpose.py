"""The `DepthwiseConvTranspose` node: a transposed convolution with a group for each input channel."""

from collections.abc import Sequence
from dataclasses import asdict

import onnx_ir as ir

from oddconv.base.checks import Array, Attribute, Shape
from oddconv.base.window import Window
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common, geometry
from oddconv.models.nodes.shared.common import FLOAT
from oddconv.models.nodes.shared.images import ConvStep
from oddconv.models.nodes.shared.inference import axis_of, with_residual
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
        w, extra = geometry.transposed_window(self.attrs, weight[-rank:], x[-rank:])
        if rank == 1:
            w = Window((1, *w.kernel), (1, *w.stride), (0, *w.pad_begin), (0, *w.pad_end), (1, *w.dilation))
            extra = (0, *extra)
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


RECORD = NodeRecord(
    schema.DEPTHWISE_CONV_TRANSPOSE,
    check=check,
    floats=("x", "weight", "bias", "residual"),
    infer=infer,
    step=DepthwiseConvTransposeStep,
    lower=lower,
)
