"""The `SparseConv` node: gather the rows that a table names, and multiply them by each tap's weight."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.base.checks import Array, Attribute, Shape
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.common import lengths, reshape
from oddconv.models.nodes.shared.inference import axis_of, with_residual
from oddconv.models.nodes.shared.sites import TableStep
from oddconv.models.nodes.shared.step import expect_count
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import SparseConvAttributes
from oddconv.ops.indices import bare
from oddconv.ops.sparse_conv import SPARSE_CONV, SparseConvProblem


def infer(given: Given, attrs: SparseConvAttributes) -> Inferred:
    return [(given["features"].dtype, with_residual((axis_of(given["table"], 1), axis_of(given["weight"], 2)), given))]


class SparseConvStep(TableStep[SparseConvAttributes]):
    operator = SPARSE_CONV

    def attributes(self, operands: dict[str, Array]) -> dict[str, Attribute]:
        return {"relu": bool(self.attrs.relu)}

    def check(self, problem: SparseConvProblem) -> None:
        expect_count("group", self.attrs.group, problem.groups)

    def out_shape(self, operands: dict[str, Array], attributes: dict[str, Attribute]) -> Shape:
        return bare(operands["table"]).shape[1], operands["weight"].shape[-1]


def lower(b: Builder, given: Given, attrs: SparseConvAttributes) -> Sequence[ir.Value]:
    """Gather the neighbours into a matrix [outputs, taps * channels], as im2col does, and multiply by the weight."""
    wide = common.widened(b, given, "features", "weight", "bias", "residual")
    groups = attrs.group
    taps, per_group, out_channels = lengths(b, wide["weight"], 3)
    count = lengths(b, given["table"], 2)[1]
    rows = common.take_rows(b, wide["features"], b.Transpose(given["table"]))
    depth = b.Mul(taps, per_group)
    if groups == 1:
        y = b.MatMul(reshape(b, rows, count, depth), reshape(b, wide["weight"], depth, out_channels))
    else:
        rows = b.Transpose(reshape(b, rows, count, taps, groups, per_group), perm=[2, 0, 1, 3])
        filters = b.Transpose(reshape(b, wide["weight"], depth, groups, b.Div(out_channels, groups)), perm=[1, 0, 2])
        y = b.MatMul(reshape(b, rows, groups, count, depth), filters)
        y = reshape(b, b.Transpose(y, perm=[1, 0, 2]), count, out_channels)
    return [common.finish(b, b.Add(y, wide["bias"]) if "bias" in wide else y, wide, given["features"], relu=attrs.relu)]


RECORD = NodeRecord(
    schema.SPARSE_CONV, floats=("features", "weight", "bias", "residual"), infer=infer, step=SparseConvStep, lower=lower
)
