"""Interpolation to another size, and sampling on a grid."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.paddle.call import Call
from oddconv.models.paddle.converters.layout import channels_first
from oddconv.models.paddle.table import converts
from oddconv.models.paddle.values import TypedBuilder, constant

_MODES = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}


def _target(op: Call) -> tuple[ir.Value | None, ir.Value | None]:
    """The output's height and width, or else the float32 factors that give them."""
    b = op.b
    op.ignore("out_d", "out_h", "out_w", "scale")
    listed, packed = op.tensors("SizeTensor", required=False), op.optional("OutSize")
    scale_tensor, scale = op.optional("Scale"), op.numbers("scale", default=[])
    if listed:
        return b.vector(listed), None
    scaled = scale_tensor is not None or (bool(scale) and min(scale) > 0)
    if packed is not None and scaled:
        raise ValueError("both a size and a scale are given")
    if packed is not None:
        return b.vector([packed]), None
    if not scaled:
        return b.const([op.integer("out_h", least=1), op.integer("out_w", least=1)]), None
    factors = b.const(scale, np.float32) if scale_tensor is None else b.cast(scale_tensor, DataType.FLOAT)
    known = constant(factors)
    return None, b.Expand(factors, [2]) if known is None else b.const(np.broadcast_to(known.ravel(), 2))


@converts(
    "nearest_interp_v2/nearest_interp bilinear_interp_v2/bilinear_interp bicubic_interp_v2/bicubic_interp",
    "X OutSize SizeTensor Scale",
)
def interpolate(op: Call) -> ir.Value:
    b = op.b
    x, restore = channels_first(op, op.tensor("X"), 4)
    mode = _MODES[op.choice([name for name in _MODES if name in op.op.type], "interp_method")]
    corners, centres = op.flag("align_corners"), op.integer("align_mode", default=1) == 0
    sizes, factors = _target(op)
    known = None if factors is None else constant(factors)
    if mode == "nearest" and (corners or known is None or (np.frexp(known)[0] != 0.5).any()):
        return restore(_nearest(b, x, sizes, factors, corners))
    if corners:
        transform = "align_corners"
    else:
        transform = "pytorch_half_pixel" if mode == "cubic" or (mode == "linear" and centres) else "asymmetric"
    if factors is not None:
        factors = b.Concat([1.0, 1.0], factors, axis=0) if known is None else b.const(np.r_[1, 1, known], np.float32)
    else:
        sizes = b.vector([b.Shape(x, end=2), sizes])
    settings = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": "floor"}
    return restore(b.Resize(x, None, factors, sizes, **settings))


def _nearest(b: TypedBuilder, x: ir.Value, sizes: ir.Value | None, factors: ir.Value | None, corners: bool) -> ir.Value:
    """Repeats Paddle's float32 arithmetic. Resize rounds differently, except when scaling by a power of two."""
    before = b.cast(b.Shape(x, start=2), DataType.FLOAT)
    after = b.Floor(b.Mul(before, factors)) if sizes is None else b.cast(sizes, DataType.FLOAT)
    if corners:
        ratios = b.Div(b.Sub(before, 1.0), b.Max(b.Sub(after, 1.0), 1.0))
    else:
        ratios = b.Div(before, after) if factors is None else b.Reciprocal(factors)
    for axis in (0, 1):
        sources = b.Mul(b.Range(0.0, b.Gather(after, axis), 1.0), b.Gather(ratios, axis))
        x = b.Gather(x, b.cast(b.Add(sources, 0.5) if corners else sources, DataType.INT64), axis=2 + axis)
    return x


@converts("grid_sampler/grid_sample", "X Grid", "Output")
def grid_sample(op: Call) -> ir.Value:
    x, _ = channels_first(op, op.tensor("X"), 4)
    mode, border = op.choice(("bilinear",), "mode"), op.choice(("zeros", "border", "reflection"), "padding_mode")
    corners = op.flag("align_corners", default=True)
    return op.b.GridSample(x, op.tensor("Grid"), mode=mode, padding_mode=border, align_corners=corners)
