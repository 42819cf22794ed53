"""The `Neighbours` node: a table [taps, targets] of the input row at each offset from each target, or -1.

Unlike `Rulebook` it needs no grid, so coordinates may be negative, as in MinkowskiEngine.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.dispatch.caller import Caller
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.common import INT32
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.keys import bounding_box, columns_of, find_rows, keys_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.native_sites import ANY_MEMORY, remember_origin, sites_input
from oddconv.models.nodes.shared.sites import check_rank
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import NeighboursAttributes
from oddconv.ops.indices import Indices, bare
from oddconv.ops.neighbours import NEIGHBOURS, NeighboursProblem


def check(given: Given, attrs: NeighboursAttributes) -> None:
    NeighboursProblem.of((0, 1 + attrs.rank), offsets=attrs.offsets, dtype="int64")


def infer(given: Given, attrs: NeighboursAttributes) -> Inferred:
    rows = axis_of(given.get("targets", given["coords"]), 0)
    return [(ir.DataType.INT32, (len(attrs.offsets) // attrs.rank, rows))]


class NeighboursStep(NodeStep[NeighboursAttributes]):
    _call = Caller[Array | Indices](NEIGHBOURS)

    def run(self, *arrays: Array) -> Sequence[Array]:
        check_rank(arrays[0], self.attrs.rank)
        operands = {name: Indices(coords) for name, coords in zip(("coords", "targets"), arrays, strict=False)}
        return (bare(self._call(operands, {"offsets": self.attrs.offsets})),)


def lower(b: Builder, given: Given, attrs: NeighboursAttributes) -> Sequence[ir.Value]:
    """Key the sites within their bounding box, and look up the key of every target plus every offset."""
    rank = attrs.rank
    sites, targets = (columns_of(b, given.get(name, given["coords"]), rank) for name in ("coords", "targets"))
    offsets = np.pad(np.reshape(attrs.offsets, (-1, rank)), ((0, 0), (1, 0))).T[:, :, None]
    lows, sizes = bounding_box(b, sites, [0] * (1 + rank), [0] * (1 + rank))
    moved = [b.Add(b.Sub(column, low), taps) for column, low, taps in zip(targets, lows, offsets, strict=True)]
    known = common.row_major(b, [b.Sub(column, low) for column, low in zip(sites, lows, strict=True)], sizes[1:])
    asked = keys_of(b, moved, sizes[1:], common.within(b, moved[0], 0, sizes[0]))
    return [b.Cast(find_rows(b, known, asked), to=INT32)]


def native(n: NativeNode, given: Given, attrs: NeighboursAttributes) -> Sequence[ir.Value]:
    from oddconv.kernels.cpu.neighbours import record

    sites = {name: sites_input(n, name, value, attrs.rank) for name, value in given.items()}
    offsets = np.array(attrs.offsets, np.int64).reshape(-1, attrs.rank)
    made, _ = record(n.plan, offsets, sites["coords"], sites.get("targets"), ANY_MEMORY)
    (table,) = n.finish(made)
    remember_origin(table, len(offsets), given["coords"])
    return [table]


RECORD = NodeRecord(schema.NEIGHBOURS, check=check, infer=infer, step=NeighboursStep, lower=lower, native=native)
