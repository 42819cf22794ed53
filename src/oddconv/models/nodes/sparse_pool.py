"""The `SparsePool` node: the maximum, average or sum of the rows that a table names."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array, Attribute
from oddconv.base.sizes import equal
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.native_sites import layer_inputs
from oddconv.models.nodes.shared.repeats import RepeatedRows
from oddconv.models.nodes.shared.sites import TableStep
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import SparsePoolAttributes
from oddconv.ops.sparse_pool import SPARSE_POOL
from oddconv.ops.table import Rulebook


def infer(given: Given, attrs: SparsePoolAttributes) -> Inferred:
    return [(given["features"].dtype, (axis_of(given["table"], 1), axis_of(given["features"], 1)))]


class SparsePoolStep(TableStep[SparsePoolAttributes]):
    operator = SPARSE_POOL

    def __init__(self, node: ir.Node, attrs: SparsePoolAttributes) -> None:
        super().__init__(node, attrs)
        self.takes_max = attrs.mode == "max"

    def attributes(self, operands: dict[str, Array]) -> dict[str, Attribute]:
        return {"mode": self.attrs.mode}

    def _on_repeats(self, repeats: RepeatedRows, given: dict[str, Array]) -> Array:
        if self.attrs.mode != "average":
            return super()._on_repeats(repeats, given)
        table = Rulebook(repeats.table)
        return repeats.average(
            given["features"], lambda rows: self._call({"features": rows, "table": table}, {"mode": "sum"})
        )


def lower(b: Builder, given: Given, attrs: SparsePoolAttributes) -> Sequence[ir.Value]:
    wide = common.widened(b, given, "features")
    table = b.Transpose(given["table"])
    features = wide["features"]
    present = b.CastLike(b.GreaterOrEqual(table, np.int32(0)), features)
    count = b.ReduceSum(present, [1])
    if attrs.mode != "max":
        y = b.ReduceSum(common.take_rows(b, features, table), [1], keepdims=0)
        y = b.Div(y, b.Max(count, b.like(1, features))) if attrs.mode == "average" else y
    else:
        best = b.ReduceMax(common.take_rows(b, features, table, b.like(-np.inf, features)), [1], keepdims=0)
        y = b.Where(b.Greater(count, b.like(0, features)), best, b.like(0, features))
    return [common.finish(b, y, wide, given["features"])]


def native(n: NativeNode, given: Given, attrs: SparsePoolAttributes) -> Sequence[ir.Value]:
    from oddconv.kernels.cpu.rulebook.every_row import divide_by_counts

    features, table, rows, ends = layer_inputs(n, given, channels=None, takes_max=attrs.mode == "max")
    operands = {"features": features, "table": table}
    if ends is None or attrs.mode != "average":
        return n.finish(n.call(SPARSE_POOL, operands, {"mode": attrs.mode})["out"])
    out = n.plan.output("out", (table.shape[1], features.shape[1]), features.dtype)
    with n.plan.when(equal(ends.shape[0], 0)):
        n.call(SPARSE_POOL, operands, {"mode": "average"}, into={"out": out})
    with n.plan.when(ends.shape[0]):
        n.call(SPARSE_POOL, operands, {"mode": "sum"}, into={"out": out})
        divide_by_counts(n.plan, out, table, rows, ends)
    return n.finish(out)


RECORD = NodeRecord(
    schema.SPARSE_POOL, floats=("features",), infer=infer, step=SparsePoolStep, lower=lower, native=native
)
