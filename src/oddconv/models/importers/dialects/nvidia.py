"""NVIDIA's sparse convolution graphs, whose edges carry only features and leave the coordinates implicit.

The coordinates become a graph input named "indices". Layers compute in float32, and results return to the
declared dtype. Attributes that serve int8 or size buffers have no effect on a float run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.importers.dialects.fields import Fields, inputs, sparse_weight
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder

_FLOAT = int(ir.DataType.FLOAT)
_RANGES = tuple(f"{tensor}_dynamic_range" for tensor in ("input", "input0", "input1", "output", "weight"))
_FOR_INT8 = ("precision", "output_precision", "weight_dynamic_ranges", *_RANGES)
_SIZES = ("ndim", "in_channels", "out_channels", "input_shape", "output_shape", "output_spatial_shape", "output_bound")


@dataclass
class _Sites:
    """The translation's state for one graph: the coordinates that go with each sparse value.

    `partners` has the input coordinates, extent and window of each strided layer, by its `rulebook` name, for the
    inverse layers.
    """

    indices: ir.Value
    dtype: int
    coords_of: dict[ir.Value, ir.Value] = field(default_factory=dict)
    partners: dict[str, tuple[ir.Value, list[int], dict[str, Any]]] = field(default_factory=dict)


def _sites(b: Builder, rank: int) -> _Sites:
    """The graph's state. The first call adds the input "indices", and makes the features' row count dynamic."""
    if "nvidia" not in b.graph.meta:
        if len(b.graph.inputs) != 1 or len(graphs.dims(b.graph.inputs[0]) or (0, 0)) != 2:
            raise ValueError("an NVIDIA sparse graph must have one input, the features [n, C]")
        (features,) = b.graph.inputs
        features.shape = ir.Shape(["sites", graphs.size(features, 1)])
        indices = ir.val("indices", ir.DataType.INT32, ["sites", 1 + rank])
        b.graph.inputs.append(indices)
        b.graph.meta["nvidia"] = _Sites(indices, int(features.dtype or _FLOAT), {features: indices})
    sites: _Sites = b.graph.meta["nvidia"]
    return sites


def _coords(sites: _Sites, features: ir.Value) -> ir.Value:
    """The coordinates of `features`: those of the nearest convolution, or input, upstream of them."""
    pending = [features]
    seen = set()
    while pending:
        value = pending.pop()
        if value in sites.coords_of:
            return sites.coords_of[value]
        if value not in seen and (producer := value.producer()) is not None:
            seen.add(value)
            pending += graphs.reads(producer)
    raise ValueError(f"its input {features.name!r} is not sparse")


def convolution(b: Builder, node: ir.Node) -> ir.Value:
    """`SparseConvolution`: features [n, C], a weight [M, *kernel, C] as in spconv, a bias and an activation."""
    f = Fields(node)
    f.only("groups", 1)
    f.only("transposed", 0)
    f.without_effect(*_FOR_INT8, *_SIZES)
    f.without_effect("output_padding", "act_alpha", "act_beta")  # of other kinds of layer and activation
    activation = f.only("activation", "None", "ReLU", "Sigmoid", "LeakyReLU")
    x, weight, bias = inputs(node, "x", "W", "B?")
    sites = _sites(b, len(f.ints("input_spatial_shape")))
    table, coords, _ = _rulebook(b, f, sites, _coords(sites, x))
    x, weight, bias = (value and b.Cast(value, to=_FLOAT) for value in (x, weight, bias))
    (y,) = b.ours(schema.SPARSE_CONV, x, sparse_weight(b, weight), table, bias, relu=activation == "ReLU")
    sites.coords_of[y] = coords
    if activation == "LeakyReLU":
        return b.LeakyRelu(y, alpha=float(f.get("act_alpha", 0.01)))
    return b.Sigmoid(y) if activation == "Sigmoid" else y


def _rulebook(b: Builder, f: Fields, sites: _Sites, coords: ir.Value) -> Sequence[ir.Value]:
    """Write a layer's `Rulebook` node, and return its outputs.

    Layers of equal geometry on equal sites later come to share one, whatever their `rulebook` attributes say.
    """
    extent = [1, *f.ints("input_spatial_shape")]
    name = f.get("rulebook", "")
    rank = len(extent) - 1
    f.without_effect("kernel_size", "stride", "padding", "dilation", "subm")  # where the kind or partner implies them
    if f.only("inverse", 0, 1):
        if name not in sites.partners:
            raise ValueError(f"it inverts the rulebook {name!r}, but strided layers made only {list(sites.partners)}")
        targets, target_extent, window = sites.partners[name]
        return b.ours(schema.RULEBOOK, coords, extent, targets, target_extent, kind="inverse", **window)
    window = {"kernel_shape": f.per_axis("kernel_size", rank=rank), "dilations": f.per_axis("dilation", 1, rank)}
    if f.only("subm", 0, 1):
        return b.ours(schema.RULEBOOK, coords, extent, kind="submanifold", **window)
    window.update(strides=f.per_axis("stride", 1, rank), pads=f.per_axis("padding", 0, rank) * 2)
    sites.partners[name] = (coords, extent, window)
    return b.ours(schema.RULEBOOK, coords, extent, kind="strided", **window)


def scatter_dense(b: Builder, node: ir.Node) -> ir.Value:
    """`ScatterDense`: sparse features to a dense [1, C, *grid], reshaped to `output_shape` if that is given."""
    f = Fields(node)
    f.only("format", "xyz", "zyx")
    f.only("output_layout", "NCHW", "")
    f.without_effect(*_FOR_INT8)
    (x,) = inputs(node, "x")
    grid = f.ints("input_spatial_shape")
    sites = _sites(b, len(grid))
    (y,) = b.ours(schema.TO_DENSE, _coords(sites, x), b.Cast(x, to=sites.dtype), [1, *grid])
    return b.Reshape(y, f.ints("output_shape")) if "output_shape" in f else y


def add(b: Builder, node: ir.Node) -> ir.Value | None:
    """`QuantAdd`, or an `Add` after a sparse layer: a float32 sum, without the int8 attributes."""
    if node.op_type == "Add" and "nvidia" not in b.graph.meta:
        return None
    Fields(node).without_effect(*_FOR_INT8)
    return b.Add(*(b.Cast(value, to=_FLOAT) for value in inputs(node, "a", "b")))


def relu(b: Builder, node: ir.Node) -> ir.Value | None:
    """A `Relu` after a sparse layer, without the int8 attributes that make it invalid ONNX."""
    Fields(node).without_effect(*_FOR_INT8)
    return b.Relu(*inputs(node, "x")) if node.attributes and "nvidia" in b.graph.meta else None


def reshape(b: Builder, node: ir.Node) -> ir.Value | None:
    """A `Reshape` whose target shape is the attribute `dims`, and not an input."""
    return b.Reshape(*inputs(node, "x"), Fields(node).ints("dims")) if "dims" in node.attributes else None


def transpose(b: Builder, node: ir.Node) -> ir.Value | None:
    """A `Transpose` whose permutation is called `dims`."""
    return b.Transpose(*inputs(node, "x"), perm=Fields(node).ints("dims")) if "dims" in node.attributes else None


def finish(graph: ir.Graph) -> None:
    """Cast a translated graph's outputs back to their declared dtype, and drop their declared shapes."""
    sites = graph.meta.pop("nvidia", None)
    for output in graph.outputs if sites else ():
        identity = output.producer()
        assert identity is not None
        cast = Builder(graph, identity).Cast(identity.inputs[0], to=int(output.dtype or sites.dtype))
        identity.replace_input_with(0, cast)
        output.shape = None
