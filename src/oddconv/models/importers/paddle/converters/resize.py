"""Interpolation to another size.

ONNX's Resize serves the usual cases, where it agrees with Paddle. The others repeat Paddle's float32 arithmetic, one
axis at a time.
"""

import functools

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters.layout import channels_first
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import TypedBuilder, constant, dims_of, dtype_of

_RANKS = {"nearest": (4, 5), "linear": (3,), "bilinear": (4,), "trilinear": (5,), "bicubic": (4,)}
_CUBIC = -0.75  # the slope of Keys' kernel at a distance of 1


def _target(op: OpCall, rank: int) -> tuple[ir.Value | None, ir.Value | None]:
    """The output's spatial sizes, or else the float32 factors that give them."""
    b = op.b
    op.ignore("out_d", "out_h", "out_w", "scale")
    listed = op.tensors("SizeTensor", required=False)
    packed = op.optional("OutSize")
    scale_tensor = op.optional("Scale")
    scale = op.numbers("scale", default=[])
    if listed:
        return b.vector(listed), None
    scaled = scale_tensor is not None or (bool(scale) and min(scale) > 0)
    if packed is not None and scaled:
        raise ValueError("both a size and a scale are given")
    if packed is not None:
        return b.vector([packed]), None
    if not scaled:
        return b.const([op.integer(name, least=1) for name in ("out_d", "out_h", "out_w")[-rank:]]), None
    factors = b.const(scale, np.float32) if scale_tensor is None else b.cast(scale_tensor, DataType.FLOAT)
    known = constant(factors)
    return None, b.Expand(factors, [rank]) if known is None else b.const(np.broadcast_to(known.ravel(), rank))


def interpolate(method: str, op: OpCall) -> ir.Value:
    """The `*_interp` ops, with `method` one of nearest, linear, bilinear, trilinear and bicubic."""
    b = op.b
    x, restore = channels_first(op, op.tensor("X"), *_RANKS[method])
    op.choice([method], "interp_method")
    rank = len(dims_of(x)) - 2
    corners = op.flag("align_corners")
    centred = (op.integer("align_mode", default=1) == 0 or method == "bicubic") and method != "nearest" and not corners
    sizes, factors = _target(op, rank)
    known = None if factors is None else constant(factors)
    doubles = method == "nearest" and not corners and known is not None and np.isin(known, 2 ** np.arange(8)).all()
    if x.dtype == DataType.FLOAT and (doubles or method == "bilinear"):
        transform = "align_corners" if corners else "pytorch_half_pixel" if centred else "asymmetric"
        return restore(_resize(b, x, sizes, factors, "nearest" if doubles else "linear", transform))

    before = b.cast(b.Shape(x, start=2), DataType.FLOAT)
    after = b.Floor(b.Mul(before, factors)) if sizes is None else b.cast(sizes, DataType.FLOAT)
    if corners:
        ratios = b.Div(b.Sub(before, 1.0), b.Max(b.Sub(after, 1.0), 1.0))
    else:
        ratios = b.Div(before, after) if factors is None else b.Reciprocal(factors)
    if not (op.since(3, 3) and method in ("linear", "trilinear")):  # a lone output then samples the very start
        ratios = b.Where(b.Equal(after, 1.0), b.const(0.0), ratios)
    unchanged = b.Equal(b.ReduceMax(b.Abs(b.Sub(before, after))), 0.0)  # Paddle copies, whatever the factors
    ratios = b.Where(unchanged, b.const(1.0), ratios)

    y = x if method == "nearest" else b.at_least_float32(x)
    for axis in range(rank):
        steps = b.Range(0.0, b.Gather(after, axis), 1.0)
        ratio = b.Gather(ratios, axis)
        sources = b.Sub(b.Mul(b.Add(steps, 0.5), ratio), 0.5) if centred else b.Mul(steps, ratio)
        if method == "nearest":
            y = _take(b, y, axis - rank, b.Add(sources, 0.5) if corners else sources)
        else:
            y = _blend(b, y, axis - rank, sources, unchanged, cubic=method == "bicubic")
    return restore(b.cast(y, dtype_of(x)))


for _method in _RANKS:
    _types = f"{_method}_interp_v2/{_method}_interp"
    converts(_types, "X OutSize SizeTensor Scale")(functools.partial(interpolate, _method))


def _resize(
    b: TypedBuilder, x: ir.Value, sizes: ir.Value | None, factors: ir.Value | None, mode: str, transform: str
) -> ir.Value:
    if factors is None:
        sizes = b.vector([b.Shape(x, end=2), sizes])
    elif (known := constant(factors)) is None:
        factors = b.Concat([1.0, 1.0], factors, axis=0)
    else:
        factors = b.const(np.r_[1, 1, known], np.float32)
    return b.Resize(x, None, factors, sizes, mode=mode, coordinate_transformation_mode=transform, nearest_mode="floor")


def _take(b: TypedBuilder, x: ir.Value, axis: int, places: ir.Value) -> ir.Value:
    """Gather along `axis` at `places`, which are truncated to integers and clamped to the axis."""
    return b.Gather(x, b.Clip(b.cast(places, DataType.INT64), 0, b.Sub(b.size(x, axis), 1)), axis=axis)


def _blend(b: TypedBuilder, x: ir.Value, axis: int, sources: ir.Value, unchanged: ir.Value, cubic: bool) -> ir.Value:
    """The weighted sum of the two or four neighbours of each source. `axis` counts from the end."""
    sources = sources if cubic else b.Relu(sources)
    terms = []
    for tap in (-1.0, 0.0, 1.0, 2.0) if cubic else (0.0, 1.0):
        places = b.Add(b.Floor(sources), tap)
        distance = b.Abs(b.Sub(sources, places))
        if not cubic:
            coefficients = [-1.0, 1.0]
        elif tap in (0, 1):
            coefficients = [_CUBIC + 2, -_CUBIC - 3, 0.0, 1.0]
        else:
            coefficients = [_CUBIC, -5 * _CUBIC, 8 * _CUBIC, -4 * _CUBIC]
        weights = b.const(coefficients[0])
        for coefficient in coefficients[1:]:
            weights = b.Add(b.Mul(weights, distance), coefficient)
        weights = b.Reshape(b.cast(weights, dtype_of(x)), [-1] + [1] * (-1 - axis))
        term = b.Mul(_take(b, x, axis, places), weights)
        terms.append(b.Where(unchanged, b.like(0, x), term) if tap else term)  # in a copy, no infinity may spread
    return functools.reduce(b.Add, terms)
