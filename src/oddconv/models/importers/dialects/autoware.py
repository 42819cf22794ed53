"""Autoware's sparse convolution nodes, which mirror spconv's functions.

An index node gives several tables (pairs, masks, an order) that only the convolution nodes read. Each of them is
replaced by our one neighbour table.
"""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.importers.dialects.fields import Fields, inputs, sparse_weight
from oddconv.models.onnx_tools.builder import Builder

_HOW_TO_RUN = ("algo", "is_train", "fp32_accum")


def implicit_gemm_pairs(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """`GetIndicePairsImplicitGemm`, whose outputs are the coordinates, three tables and the count of sites."""
    return _pairs(b, node, tables=3)


def native_pairs(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """`GetIndicePairs`, whose outputs are the coordinates, two tables and the count of sites."""
    return _pairs(b, node, tables=2)


def _pairs(b: Builder, node: ir.Node, tables: int) -> Sequence[ir.Value]:
    f = Fields(node)
    f.only("transpose", 0)
    f.without_effect(*_HOW_TO_RUN, "out_padding")  # which only a transposed layer has
    grid = f.ints("spatial_shape")
    rank = len(grid)
    subm = f.only("subm", 0, 1)
    strides = f.per_axis("stride", 1, rank)
    pads = f.per_axis("padding", 0, rank) * 2
    table, coords, _ = b.ours(
        schema.RULEBOOK,
        *inputs(node, "indices"),
        [f.integer("batch_size"), *grid],
        kind="submanifold" if subm else "strided",
        kernel_shape=f.per_axis("ksize", rank=rank),
        strides=None if subm else strides,
        pads=None if subm else pads,
        dilations=f.per_axis("dilation", 1, rank),
    )
    count = b.Cast(b.ours(schema.COUNT, coords)[0], to=int(node.outputs[-1].dtype or ir.DataType.INT32))
    return coords, *[table] * tables, count


def implicit_gemm(b: Builder, node: ir.Node) -> ir.Value:
    """`ImplicitGemm`: a sparse convolution with a weight [M, *kernel, C], and an optional bias and activation."""
    if len(node.inputs) == 7:
        raise ValueError("its seven-input form is int8, which is not supported; export the model in float")
    f = Fields(node)
    features, weight, table, _, _, bias = inputs(node, "features", "W", "pairs", "mask", "order", "B?")
    f.without_effect(*_HOW_TO_RUN, "is_subm", "act_alpha", "act_beta")
    f.without_effect("output_scale", "output_add_scale")  # of the int8 form
    activation = f.only("act_type", 0, 1, 2, 3)
    (y,) = b.ours(schema.SPARSE_CONV, features, sparse_weight(b, weight), table, bias, relu=activation == 1)
    if activation == 3:
        return b.LeakyRelu(y, alpha=float(f.get("act_alpha", 0.0)))
    return b.Sigmoid(y) if activation == 2 else y


def indice_conv(b: Builder, node: ir.Node) -> ir.Value:
    """`IndiceConv`: a sparse convolution with a weight [M, *kernel, C], and no bias."""
    Fields(node).without_effect(*_HOW_TO_RUN, "is_subm")
    features, weight, table, _, _ = inputs(node, "features", "W", "pairs", "counts", "m")
    return b.ours(schema.SPARSE_CONV, features, sparse_weight(b, weight), table)[0]
