"""Deformable attention as a `GridSample` for each level."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.lowering import common
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder


def _merged_with_batch(b: Builder, x: ir.Value, rank: int) -> ir.Value:
    """[N, heads, ...] as [N * heads, ...]."""
    return b.Reshape(x, b.Concat(np.array([-1]), b.Slice(b.Shape(x), [2], [rank]), axis=0))


def deform_attention(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    levels = graphs.size(given["shapes"], 0) or graphs.size(given["locations"], 3) or graphs.size(given["weights"], 3)
    if not levels:
        raise ValueError("its number of levels must be fixed in the graph, to be written as standard ONNX")
    wide = common.widened(b, given, "value", "locations", "weights")
    value, locations, weights = (
        b.Transpose(wide[name], perm=order)
        for name, order in zip(("value", "locations", "weights"), schema.ATTENTION_ORDERS, strict=True)
    )
    one, two, outside = (b.like(number, wide["value"]) for number in (1, 2, schema.ATTENTION_OUTSIDE))
    images = _merged_with_batch(b, value, 4)
    grids = b.Sub(b.Mul(locations, two), one)
    grids = b.Where(b.Less(b.Abs(grids), outside), grids, outside)
    shapes, start, sums = b.Cast(given["shapes"], to=ir.DataType.INT64), b.const([0]), []
    for level in range(levels):
        size = b.Gather(shapes, level)
        end = b.Add(start, common.product(b, common.entries(b, size, 2)))
        image = b.Reshape(b.Slice(images, start, end, [2]), b.Concat(np.array([0, 0]), size, axis=0))
        samples = b.GridSample(image, _merged_with_batch(b, b.Gather(grids, level), 5))
        scales = b.Unsqueeze(_merged_with_batch(b, b.Gather(weights, level), 4), [1])
        sums.append(b.ReduceSum(b.Mul(samples, scales), [3], keepdims=0))
        start = end
    batch, queries = (b.Gather(b.Shape(given["weights"]), [axis]) for axis in (0, 1))
    by_channel = b.Reshape(b.Sum(*sums), b.Concat(batch, np.array([-1]), queries, axis=0))
    return [b.CastLike(b.Transpose(by_channel, perm=[0, 2, 1]), given["value"])]
