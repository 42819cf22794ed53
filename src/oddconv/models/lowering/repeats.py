"""Lowering sparse layers whose input may have duplicate coordinates, all of whose rows count (`schema.EVERY_ROW`).

Row r of n gets a partner, row n + r. That holds the sum or the maximum of the site's rows if r is the first of them,
and a new table names the partners. docs/onnx-nodes.md says which taps read them.
"""

from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.common import INT32, INT64
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder
from oddconv.ops.rulebook import NO_CENTRE, centre_tap


class _Partners(NamedTuple):
    firsts: ir.Value  # [n, 1]: the first row at each row's site
    table: ir.Value


def merge_rows(pending: list[ir.Node]) -> bool:
    """Rewrite such layers among these nodes, and say if there were any. The new nodes are still to be lowered."""
    made: dict[tuple[ir.Node, ir.Graph], _Partners] = {}
    for node in pending:
        if (rulebook := _counting_rulebook(node)) is not None:
            graph = graphs.owner(node)
            b = Builder(graph, node)
            if (rulebook, graph) not in made:
                made[rulebook, graph] = _partners(b, rulebook)
            y = _layer(b, node, made[rulebook, graph])
            y.type = node.outputs[0].type
            y.shape = node.outputs[0].shape
            graphs.replace(node, [y])
    return bool(made)


def _counting_rulebook(node: ir.Node) -> ir.Node | None:
    """The node that made a layer's table, if it says that every row counts."""
    if not graphs.is_ours(node, schema.SPARSE_CONV, schema.SPARSE_POOL):
        return None
    producer = graphs.operands(node)["table"].producer()
    if producer is None or not graphs.is_ours(producer, schema.RULEBOOK):
        return None
    return producer if graphs.typed_attributes(producer, schema.RULEBOOK).lenient == schema.EVERY_ROW else None


def _partners(b: Builder, rulebook: ir.Node) -> _Partners:
    attrs = graphs.typed_attributes(rulebook, schema.RULEBOOK)
    coords = graphs.operands(rulebook)["coords"]
    rank = len(attrs.kernel_shape)
    table = rulebook.outputs[0]
    if rulebook.graph is not b.graph:  # it may stay with the runner, whose tables are no tensors
        table = b.ours(schema.RULEBOOK, *rulebook.inputs, **{**asdict(attrs), "lenient": 1})[0]
    table = b.Cast(table, to=INT64)
    firsts = b.Cast(b.ours(schema.NEIGHBOURS, coords, rank=rank, offsets=[0] * rank)[0], to=INT64)
    count = common.lengths(b, firsts, 2)[1]
    partners = common.number_or_missing(b, b.Add(table, count), [b.GreaterOrEqual(table, 0)])
    centre = centre_tap(attrs.kind, attrs.kernel_shape)
    if centre != NO_CENTRE:
        is_first = b.Equal(firsts, common.arange(b, count))
        before = common.number_or_missing(b, b.Slice(partners, [0], [centre]), [is_first])
        partners = b.Concat(before, b.Slice(table, [centre], [2**31 - 1]), axis=0)
    return _Partners(b.Transpose(firsts), b.Cast(partners, to=INT32))


def _extended(b: Builder, features: ir.Value, firsts: ir.Value, reduction: str) -> ir.Value:
    """The features [n, C] followed by their partner rows [n, C], which merge each site's rows by `reduction`."""
    shape = b.Shape(features)
    start = features if reduction == "max" else b.Expand(b.like(0, features), shape)
    merged = b.ScatterElements(start, b.Expand(firsts, shape), features, reduction=reduction)
    extended = b.Concat(features, merged, axis=0)
    extended.type = features.type
    return extended


def _layer(b: Builder, node: ir.Node, partners: _Partners) -> ir.Value:
    given = graphs.operands(node)
    attrs = graphs.attributes(node)
    wide = common.widened(b, given, "features", "weight", "bias", "residual")
    features = _extended(b, wide["features"], partners.firsts, "max" if attrs.get("mode") == "max" else "add")
    if graphs.is_ours(node, schema.SPARSE_CONV):
        others = wide["weight"], partners.table, wide.get("bias"), wide.get("residual")
        (y,) = b.ours(schema.SPARSE_CONV, features, *others, **attrs)
    elif attrs["mode"] != "average":
        (y,) = b.ours(schema.SPARSE_POOL, features, partners.table, **attrs)
    else:
        ones = b.Expand(b.like(np.ones((1, 1)), features), b.Shape(partners.firsts))
        ones.type = features.type
        (sums,) = b.ours(schema.SPARSE_POOL, features, partners.table, mode="sum")
        (counts,) = b.ours(schema.SPARSE_POOL, _extended(b, ones, partners.firsts, "add"), partners.table, mode="sum")
        y = b.Div(sums, b.Max(counts, b.like(1, features)))
    return common.finish(b, y, {}, given["features"])
