"""The `Coalesce` node: sort a sparse tensor's sites, and sum the rows of those that repeat."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv import sparse
from oddconv.base.checks import Array
from oddconv.models import schema
from oddconv.models.nodes.record import Given, NodeRecord
from oddconv.models.nodes.shared import guards
from oddconv.models.nodes.shared.inference import infer_merged
from oddconv.models.nodes.shared.keys import sum_equal_rows
from oddconv.models.nodes.shared.sites import coo_tensors
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import Attributes


class CoalesceStep(NodeStep[Attributes]):
    def run(self, *arrays: Array) -> Sequence[Array]:
        out = sparse.coalesce(*coo_tensors(*arrays))
        return out.indices.T.copy(), out.values


def lower(b: Builder, given: Given, attrs: Attributes) -> Sequence[ir.Value]:
    return sum_equal_rows(b, guards.coordinates(b, given["coords"]), given)


RECORD = NodeRecord(schema.COALESCE, floats=("features",), infer=infer_merged, step=CoalesceStep, lower=lower)
