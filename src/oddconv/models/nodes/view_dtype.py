"""The `ViewDtype` node: a tensor's bytes as another dtype.

It is lowered by way of unsigned integers, which shifts cut or join to the new width.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.dense.views import view_dtype
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import guards
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools import graphs, runtime
from oddconv.models.onnx_tools.builder import OPSET, Builder
from oddconv.models.schema import ViewDtypeAttributes

_BIT_CAST_OPSET = 26


def check(given: Given, attrs: ViewDtypeAttributes) -> None:
    if not graphs.NUMERIC.issuperset((attrs.source, attrs.to)):
        raise ValueError(f"source and to must be ONNX dtypes that NumPy has, got {attrs.source} and {attrs.to}")


def infer(given: Given, attrs: ViewDtypeAttributes) -> Inferred:
    source = ir.DataType(attrs.source)
    to = ir.DataType(attrs.to)
    shape = graphs.dims(given["x"])
    if given["x"].dtype not in (None, source):
        raise TypeError(f"x is {given['x'].dtype}, but the attribute source says {source}")
    if not shape:
        return [(to, shape)]
    last = graphs.size(given["x"], -1)
    return [(to, (*shape[:-1], last and last * source.bitwidth // to.bitwidth))]


class ViewDtypeStep(NodeStep[ViewDtypeAttributes]):
    fresh = False

    def run(self, *arrays: Array) -> Sequence[Array]:
        return (view_dtype(np.asarray(arrays[0], order="C"), ir.DataType(self.attrs.to).numpy()),)


def lower(b: Builder, given: Given, attrs: ViewDtypeAttributes) -> Sequence[ir.Value]:
    source = ir.DataType(attrs.source)
    to = ir.DataType(attrs.to)
    old = source.bitwidth
    new = to.bitwidth
    x = guards.with_wide_integers(b, given["x"], "dtype views")
    bits = (b.BitCast if _is_float(source) else b.Cast)(x, to=int(_unsigned(old)))
    if old != new:
        leading = b.Shape(bits, end=-1)
        last = b.Div(b.Mul(b.Shape(bits, start=-1), old), new)
        shifts = np.arange(0, max(old, new), min(old, new)).astype(_unsigned(max(old, new)).numpy())
        if new < old:
            parts = b.Cast(b.BitShift(b.Unsqueeze(bits, [-1]), shifts, direction="RIGHT"), to=int(_unsigned(new)))
            bits = b.Reshape(parts, b.Concat(leading, last, axis=0), allowzero=1)
        else:
            parts = b.Reshape(bits, b.Concat(leading, last, [len(shifts)], axis=0), allowzero=1)
            parts = b.BitShift(b.Cast(parts, to=int(_unsigned(new))), shifts, direction="LEFT")
            bits = b.Gather(parts, 0, axis=-1)
            for index in range(1, len(shifts)):
                bits = b.BitwiseOr(bits, b.Gather(parts, index, axis=-1))
    return [(b.BitCast if _is_float(to) else b.Cast)(bits, to=int(to))]


def opset(node: ir.Node) -> int:
    """The opset that the lowering needs. Only `BitCast` shows a float's bits, NaN payloads included."""
    attrs = graphs.typed_attributes(node, schema.VIEW_DTYPE)
    floats = _is_float(attrs.source) or _is_float(attrs.to)
    if floats and not (onnx.defs.has("BitCast") and ("", "BitCast") in runtime.kernels()):
        raise ValueError("a dtype view of floats needs BitCast; upgrade onnx and onnxruntime, or use --keep-ops")
    return _BIT_CAST_OPSET if floats else OPSET


def _is_float(dtype: int) -> bool:
    return ir.DataType(dtype).is_floating_point()


def _unsigned(bits: int) -> ir.DataType:
    return ir.DataType[f"UINT{bits}"]


RECORD = NodeRecord(schema.VIEW_DTYPE, check=check, infer=infer, step=ViewDtypeStep, lower=lower, opset=opset)
