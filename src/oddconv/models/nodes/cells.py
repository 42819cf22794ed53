"""The `Cells` node: the output sites of a strided or generative layer, on no fixed grid."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.dispatch.caller import Caller
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared.keys import bounding_box, columns_of, distinct_sites, keys_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.native_sites import ANY_MEMORY, sites_input
from oddconv.models.nodes.shared.sites import check_rank
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import CellsAttributes
from oddconv.ops.cells import CELLS, CellsProblem
from oddconv.ops.indices import Indices, bare


def check(given: Given, attrs: CellsAttributes) -> None:
    CellsProblem.of((0, 1 + len(attrs.cell)), cell=attrs.cell, offsets=attrs.offsets, dtype="int64")


def infer(given: Given, attrs: CellsAttributes) -> Inferred:
    return [(given["coords"].dtype, (None, 1 + len(attrs.cell)))]


class CellsStep(NodeStep[CellsAttributes]):
    _call = Caller[Array | Indices](CELLS)

    def run(self, *arrays: Array) -> Sequence[Array]:
        check_rank(arrays[0], len(self.attrs.cell))
        attributes = {"cell": self.attrs.cell, "offsets": self.attrs.offsets}
        return (bare(self._call({"coords": Indices(arrays[0])}, attributes)),)


def lower(b: Builder, given: Given, attrs: CellsAttributes) -> Sequence[ir.Value]:
    """Key each site's output cells within their bounding box, and keep the distinct ones."""
    rank = len(attrs.cell)
    offsets = np.pad(np.reshape(attrs.offsets or [0] * rank, (-1, rank)), ((0, 0), (1, 0)))
    sites = columns_of(b, given["coords"], rank)
    sides = (1, *attrs.cell)
    lows, sizes = bounding_box(b, sites, (offsets.min(0) - sides + 1).tolist(), offsets.max(0).tolist())
    moved = []
    aligned = []
    for column, low, taps, side in zip(sites, lows, offsets.T[:, :, None], sides, strict=True):
        excess = b.Mod(position := b.Add(column, taps), side)
        moved.append(b.Sub(b.Sub(position, excess), low))
        aligned += [b.Equal(excess, 0)] * bool(attrs.offsets)
    found = distinct_sites(b, moved, keys_of(b, moved, sizes[1:], *aligned))
    columns = [b.Unsqueeze(b.Add(column, low), [1]) for column, low in zip(found, lows, strict=True)]
    return [b.CastLike(b.Concat(*columns, axis=1), given["coords"])]


def native(n: NativeNode, given: Given, attrs: CellsAttributes) -> Sequence[ir.Value]:
    from oddconv.kernels.cpu.cells import record

    coords = sites_input(n, "coords", given["coords"], len(attrs.cell))
    problem = CellsProblem.of((0, 1 + coords.rank), cell=attrs.cell, offsets=attrs.offsets, dtype=coords.dtype)
    sites, _ = record(n.plan, problem, coords, ANY_MEMORY)
    return n.finish(sites)


RECORD = NodeRecord(schema.CELLS, check=check, infer=infer, step=CellsStep, lower=lower, native=native)
