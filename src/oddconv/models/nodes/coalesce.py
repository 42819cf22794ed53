"""The `Coalesce` node: sort a sparse tensor's sites, and sum the rows of those that repeat."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.kernels.cpu import merging
from oddconv.kernels.cpu.runtime.recorded import Recorded
from oddconv.models import schema
from oddconv.models.nodes.record import Given, NodeRecord
from oddconv.models.nodes.shared import common, guards
from oddconv.models.nodes.shared.inference import infer_merged
from oddconv.models.nodes.shared.keys import sum_equal_rows
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.rows import native_rows
from oddconv.models.nodes.shared.sites import check_sites
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import Attributes

_coalesce = Recorded(merging.coalesce)


class CoalesceStep(NodeStep[Attributes]):
    def run(self, *arrays: Array) -> Sequence[Array]:
        coords, features = arrays
        check_sites(coords, features)
        out_coords, y = _coalesce(coords, common.as_computed(features))
        return out_coords, common.rounded(y, features.dtype)


def lower(b: Builder, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    return sum_equal_rows(b, guards.coordinates(b, given["coords"]), given)


def native(n: NativeNode, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    return n.finish(*merging.coalesce(n.plan, *native_rows(n, given["coords"], given["features"])))


RECORD = NodeRecord(
    schema.COALESCE, floats=("features",), infer=infer_merged, step=CoalesceStep, lower=lower, native=native
)
