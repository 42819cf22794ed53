"""The `ToDense` node: scatter a sparse tensor's rows into a dense tensor of zeros."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.base.memory import check_fits
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.kernels.cpu.to_dense import to_dense
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common, geometry
from oddconv.models.nodes.shared.common import INT64, reshape
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.keys import end_of, keys_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.rows import native_rows
from oddconv.models.nodes.shared.sites import check_sites
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.assertions import require_all
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import ToDenseAttributes

_to_dense = Recorded(to_dense)


def infer(given: Given, attrs: ToDenseAttributes) -> Inferred:
    features = given["features"]
    known = graphs.constant(given["extent"])
    length = graphs.size(given["extent"], 0) or graphs.size(given["coords"], 1)
    if not length:
        return [(features.dtype, None)]
    batch, *grid = [None] * length if known is None else [n if n >= 0 else None for n in known.ravel().tolist()]
    channels = axis_of(features, 1)
    return [(features.dtype, (batch, *grid, channels) if attrs.channels_last else (batch, channels, *grid))]


class ToDenseStep(NodeStep[ToDenseAttributes]):
    def run(self, *arrays: Array) -> Sequence[Array]:
        coords, features, extent = arrays
        check_sites(coords, features)
        rank = coords.shape[1] - 1
        batch, grid = geometry.split_extent(extent, rank)
        if batch >= 0:
            check_fits("the dense tensor", (batch, *grid, features.shape[1]), features.itemsize)
        last = bool(self.attrs.channels_last)
        extent = np.asarray(extent, np.int64)
        return _to_dense(coords, features, extent, rank=rank, channels_last=last, lenient=bool(self.attrs.lenient))


def _width(given: Given) -> int:
    """The number of coordinates of a site."""
    width = graphs.size(given["extent"], 0) or graphs.size(given["coords"], 1)
    if not width:
        raise ValueError("the number of spatial axes must be fixed, by the shape of its coords or its extent")
    return width


def lower(b: Builder, given: Given, attrs: ToDenseAttributes) -> Sequence[ir.Value]:
    """Each cell finds its last row, and takes it. A spare cell at the end receives the rows outside the grid."""
    width = _width(given)
    wide = b.Cast(given["coords"], to=INT64)
    columns = [b.Gather(wide, axis, axis=1) for axis in range(width)]
    batch, *grid = common.entries(b, b.Cast(given["extent"], to=INT64), width)
    batch = b.Where(b.Less(batch, 0), end_of(b, columns[0], [1]), batch)
    empty = b.Expand(-1, b.Add(common.product(b, [batch, *grid]), 1))
    ends = [batch] if attrs.lenient else [batch, *grid]
    inside = [b.GreaterOrEqual(column, 0) for column in columns]
    inside += [b.Less(column, end) for column, end in zip(columns, ends, strict=False)]
    message = "a dense tensor's sites must lie inside the grid"
    cells = require_all(b, keys_of(b, columns, grid), common.every(b, inside), message)
    rows = b.ScatterElements(empty, cells, common.arange(b, b.Shape(columns[0])), reduction="max")
    y = common.take_rows(b, given["features"], reshape(b, b.Slice(rows, [0], [-1]), batch, *grid))
    return [y if attrs.channels_last else b.Transpose(y, perm=[0, width, *range(1, width)])]


def native(n: NativeNode, given: Given, attrs: ToDenseAttributes) -> Sequence[ir.Value]:
    width = _width(given)
    rows = native_rows(n, given["coords"], given["features"], width=width)
    extent = n.input("extent", given["extent"], (width,))
    if extent.dtype not in ("int32", "int64"):
        raise TypeError(f"an extent must be int32 or int64, got {extent.dtype}")
    last = bool(attrs.channels_last)
    return n.finish(*to_dense(n.plan, *rows, extent, rank=width - 1, channels_last=last, lenient=bool(attrs.lenient)))


RECORD = NodeRecord(schema.TO_DENSE, floats=("features",), infer=infer, step=ToDenseStep, lower=lower, native=native)
