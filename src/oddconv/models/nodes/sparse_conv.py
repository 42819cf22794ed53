"""The `SparseConv` node: gather the rows that a table names, and multiply them by each tap's weight."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.base.checks import Array, Attribute, Shape
from oddconv.base.sizes import Variable, choose, equal
from oddconv.kernels.cpu.runtime.views import View
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common
from oddconv.models.nodes.shared.common import lengths, reshape
from oddconv.models.nodes.shared.inference import axis_of, with_residual
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.native_sites import layer_inputs
from oddconv.models.nodes.shared.sites import TableStep
from oddconv.models.nodes.shared.step import expect_count
from oddconv.models.onnx_tools import graphs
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


def native(n: NativeNode, given: Given, attrs: SparseConvAttributes) -> Sequence[ir.Value]:
    """The kernel adds a residual that has a column for each channel. Any other goes to a standard `Add`."""
    weight = n.fixed_input("weight", given["weight"])
    if len(weight.shape) != 3:
        raise ValueError(f"weight must have a shape (taps, C / groups, M), got {weight.shape}")
    out_channels = weight.shape[2]
    features, table, _, _ = layer_inputs(n, given, weight.shape[1] * attrs.group)
    operands = {"features": features, "weight": weight, "table": table}
    if "bias" in given:
        operands["bias"] = n.input("bias", given["bias"], (out_channels,))
    residual = given.get("residual")
    if residual is not None and (graphs.dims(residual) or ())[1:] != (out_channels,):
        (y,) = n.finish(n.call(SPARSE_CONV, operands, {"relu": False})["out"])
        total = n.b.Add(y, n.b.CastLike(residual, y))
        result = n.b.Relu(total) if attrs.relu else total
        result.type = y.type
        return [result]
    if residual is not None:
        operands |= _broadcast_rows(n, table, n.input("residual", residual, (None, out_channels)))
    return n.finish(n.call(SPARSE_CONV, operands, {"relu": bool(attrs.relu)})["out"])


def _broadcast_rows(n: NativeNode, table: View, residual: View) -> dict[str, View]:
    """The table and the residual for as many outputs as each other. Either may come with just one."""
    from oddconv.kernels.cpu.rulebook.stretching import stretched

    rows, channels = residual.shape
    sites = table.shape[1]
    out_rows = choose(equal(sites, 1), rows, sites)
    message = "there are {} output sites, so residual must have as many rows or one, got {}"
    n.plan.require(equal(rows, out_rows) | equal(rows, 1), message, sites, rows)
    address = Variable("residual")  # not a constant's own, which would be taken for an array of the new shape
    n.plan.let(address, residual.start)
    spread = View(address, (out_rows, channels), (choose(equal(rows, 1), 0, channels), 1), residual.dtype)
    return {"table": stretched(n.plan, table, out_rows), "residual": spread}


RECORD = NodeRecord(
    schema.SPARSE_CONV,
    floats=("features", "weight", "bias", "residual"),
    infer=infer,
    step=SparseConvStep,
    lower=lower,
    native=native,
)
