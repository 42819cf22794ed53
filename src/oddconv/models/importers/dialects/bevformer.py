"""The plug-in nodes of BEVFormer's TensorRT export (DerryHub/BEVFormer_tensorrt), as its PyTorch functions define them.

A name that ends in 2 is the same node with another kernel for float16. These files are of opset 13, so the nodes
written here fit every opset from 11. Positions and sums are in float32, and results have the dtype of the data.
"""

import math

import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.importers.dialects import deformable, sampling
from oddconv.models.importers.dialects.fields import Fields, inputs
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder

_GRID_UNIT = 10.0  # the samplers' grids run from -10 to 10
_KEEPING_VALUES = ("Reshape", "Transpose", "Flatten", "Identity", "Cast", "QuantizeLinear", "DequantizeLinear")


def _float(b: Builder, value: ir.Value) -> ir.Value:
    return b.Cast(value, to=int(ir.DataType.FLOAT))


def _flat_integers(b: Builder, value: ir.Value) -> ir.Value:
    return b.Reshape(b.Cast(value, to=int(ir.DataType.INT64)), [-1])


def _lengths(b: Builder, value: ir.Value, *axes: int) -> ir.Value:
    return b.Gather(b.Shape(value), list(axes))


def _shaped(b: Builder, value: ir.Value, *parts: ir.Value | list[int]) -> ir.Value:
    return b.Reshape(value, b.Concat(*parts, axis=0))


def attention(b: Builder, node: ir.Node) -> ir.Value:
    """`MultiScaleDeformableAttnTRT`: deformable attention that also computes its locations and its softmax.

    Offsets are in pixels, from reference points [N, Q, 1, 2 * G] that a level's points take in turn.
    """
    value, shapes, centres, offsets, logits = inputs(
        node, "value", "spatial_shapes", "reference_points", "sampling_offsets", "attention_weights"
    )
    queries = _lengths(b, centres, 0, 1)
    heads = b.Concat(queries, _lengths(b, value, 2), axis=0)
    levels = _lengths(b, shapes, 0)

    # Each head's numbers stay in one row, since broadcasting over a last axis of 2 is slow.
    offsets = _shaped(b, _float(b, offsets), heads, [-1])
    row = _lengths(b, offsets, 3)
    points = b.Div(row, b.Mul(levels, 2))
    sides = b.Tile(b.Gather(_float(b, shapes), [1, 0], axis=1), b.Concat([1], points, axis=0))
    centres = _shaped(b, _float(b, centres), queries, [1, -1])
    centres = b.Tile(centres, b.Concat([1, 1, 1], b.Div(row, _lengths(b, centres, 3)), axis=0))
    locations = b.Add(centres, b.Div(offsets, b.Reshape(sides, [-1])))

    weights = _shaped(b, _float(b, logits), heads, [-1])
    if not _is_softmax(logits):
        weights = b.Softmax(weights, axis=3)
    locations = _shaped(b, locations, heads, levels, points, [2])
    weights = _shaped(b, weights, heads, levels, points)
    (y,) = b.ours(schema.DEFORM_ATTENTION, value, shapes, locations, weights)
    return _shaped(b, y, heads, _lengths(b, value, 3))


def _is_softmax(value: ir.Value | None) -> bool:
    """Whether a value comes from a `Softmax`, through nodes that only reshape or convert it.

    Until November 2023 the attention plug-in had no softmax of its own, and the graph had one ahead of it.
    """
    producer = None if value is None else value.producer()
    if producer is not None and graphs.is_standard(producer, *_KEEPING_VALUES):
        return _is_softmax(producer.inputs[0])
    return graphs.is_standard(producer, "Softmax")


def grid_sampler(b: Builder, node: ir.Node) -> ir.Value:
    """`GridSampler2DTRT` and `GridSampler3DTRT`: `grid_sample`, with a channels-first grid from -10 to 10."""
    x, grid = inputs(node, "input", "grid")
    order = [0, 2, 3, 4, 1] if "3D" in node.op_type else [0, 2, 3, 1]
    grid = b.Transpose(b.Div(_float(b, grid), _GRID_UNIT), perm=order)
    return b.CastLike(sampling.sample(b, _float(b, x), grid, **sampling.settings(Fields(node))), x)


def rotate(b: Builder, node: ir.Node) -> ir.Value:
    """`RotateTRT`: turn an image [C, H, W] anticlockwise, by an angle in degrees, about a centre (x, y) in pixels."""
    image, angle, centre = inputs(node, "img", "angle", "center")
    if image.dtype is not None and not image.dtype.is_floating_point():
        raise TypeError(f"img must hold floats, got {str(image.dtype).lower()}")
    mode = sampling.MODES[int(Fields(node).only("interpolation", 0, 1))]
    size = _float(b, _lengths(b, image, 2, 1))
    centre = b.Reshape(_float(b, centre), [2])
    radians = b.Mul(b.Reshape(_float(b, angle), [1]), math.pi / 180)
    cos = b.Cos(radians)
    sin = b.Sin(radians)

    # A pixel's distances from the centre, along the turned axes, lead to the point that it shows.
    x, y = (b.Sub(b.Range(0.5, b.Gather(size, axis), 1.0), b.Gather(centre, axis)) for axis in (0, 1))
    across = b.Mul(b.Reshape(x, [1, 1, -1, 1]), b.Concat(cos, sin, axis=0))
    down = b.Mul(b.Reshape(y, [1, -1, 1, 1]), b.Concat(b.Neg(sin), cos, axis=0))
    grid = b.Sub(b.Div(b.Mul(b.Add(b.Add(across, down), centre), 2.0), size), 1.0)
    batch = _shaped(b, _float(b, image), [1], b.Shape(image))
    return b.CastLike(b.Reshape(sampling.sample(b, batch, grid, mode=mode), b.Shape(image)), image)


def inverse(b: Builder, node: ir.Node) -> ir.Value:
    """`InverseTRT`: the inverse of each matrix in a batch."""
    (x,) = inputs(node, "x")
    return b.CastLike(b.node("Inverse", [_float(b, x)], domain=graphs.EXTENSIONS)[0], x)


def dot_product_attention(b: Builder, node: ir.Node) -> ir.Value:
    """`QKVTRT`: scaled dot-product attention on tensors [batch, length, channels]."""
    given = inputs(node, "query", "key", "value")
    query, key, value = (_float(b, each) for each in given)
    query = b.Div(query, b.Sqrt(_float(b, _lengths(b, query, 2))))
    weights = b.Softmax(b.MatMul(query, b.Transpose(key, perm=[0, 2, 1])), axis=2)
    return b.CastLike(b.MatMul(weights, value), given[0])


def bev_pool(b: Builder, node: ir.Node) -> ir.Value:
    """`BEVPoolV2TRT`: pool camera features into a bird's-eye grid [1, H, W, C].

    Each interval of points sums depth times features into the cell of its first point.
    """
    f = Fields(node)
    height = f.integer("out_height")
    width = f.integer("out_width")
    depth, features, *lists = inputs(
        node, "depth", "feat", "ranks_depth", "ranks_feat", "ranks_bev", "interval_starts", "interval_lengths"
    )
    depth_rows, feature_rows, cells, starts, counts = (_flat_integers(b, each) for each in lists)
    points, firsts = _points_of_intervals(b, starts, counts)
    channels = _lengths(b, features, -1)
    scales = b.Gather(b.Reshape(_float(b, depth), [-1, 1]), b.Gather(depth_rows, points))
    rows = b.Gather(_shaped(b, _float(b, features), [-1], channels), b.Gather(feature_rows, points))
    coords = b.Mul(b.Reshape(b.Gather(cells, firsts), [-1, 1]), [0, 1])  # (batch, cell)
    coords, sums = b.ours(schema.COALESCE, coords, b.Mul(rows, scales))
    zeros = b.Expand(0.0, b.Concat([height * width], channels, axis=0))
    pooled = b.ScatterND(zeros, b.Gather(coords, [1], axis=1), sums)
    return b.CastLike(_shaped(b, pooled, [1, height, width], channels), features)


def _points_of_intervals(b: Builder, starts: ir.Value, counts: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Expand intervals (start, count) into their points' indices, and give the start of each point's interval."""
    filled = b.Reshape(b.NonZero(b.Greater(counts, 0)), [-1])
    starts = b.Gather(starts, filled)
    bounds = b.CumSum(b.Concat([0], b.Gather(counts, filled), axis=0), 0)
    places = b.Range(0, b.Gather(bounds, -1), 1)
    marks = b.ScatterElements(b.Expand(0, b.Add(b.Shape(places), 1)), bounds, b.Expand(1, b.Shape(bounds)))
    owners = b.Sub(b.Gather(b.CumSum(marks, 0), places), 1)
    firsts = b.Gather(starts, owners)
    return b.Add(firsts, b.Sub(places, b.Gather(bounds, owners))), firsts


_PAIRED = {
    "MultiScaleDeformableAttnTRT": attention,
    "ModulatedDeformableConv2dTRT": deformable.mmcv_modulated,
    "GridSampler2DTRT": grid_sampler,
    "GridSampler3DTRT": grid_sampler,
    "RotateTRT": rotate,
    "QKVTRT": dot_product_attention,
    "BEVPoolV2TRT": bev_pool,
}
TRANSLATIONS = {"InverseTRT": inverse} | {name + end: each for name, each in _PAIRED.items() for end in ("", "2")}
