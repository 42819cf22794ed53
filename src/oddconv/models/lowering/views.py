"""A dtype view in standard ONNX: to unsigned integers, cut or joined by shifts, and on to the new dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.lowering import guards
from oddconv.models.onnx_tools import graphs, runtime
from oddconv.models.onnx_tools.builder import OPSET, Builder

_BIT_CAST_OPSET = 26


def opset_for(node: ir.Node) -> int:
    """The opset that a node's lowering needs. Only `BitCast` shows a float's bits, NaN payloads included."""
    attrs = graphs.attributes(node)
    floats = graphs.is_ours(node, schema.VIEW_DTYPE) and any(_is_float(attrs[name]) for name in ("source", "to"))
    if floats and not (onnx.defs.has("BitCast") and ("", "BitCast") in runtime.kernels()):
        raise ValueError("a dtype view of floats needs BitCast; upgrade onnx and onnxruntime, or use --keep-ops")
    return _BIT_CAST_OPSET if floats else OPSET


def _is_float(dtype: int) -> bool:
    return ir.DataType(dtype).is_floating_point()


def _unsigned(bits: int) -> ir.DataType:
    return ir.DataType[f"UINT{bits}"]


def view_dtype(b: Builder, given: dict[str, ir.Value], attrs: dict[str, Any]) -> Sequence[ir.Value]:
    source, to = ir.DataType(attrs["source"]), ir.DataType(attrs["to"])
    old, new = source.bitwidth, to.bitwidth
    x = guards.with_wide_integers(b, given["x"], "dtype views")
    bits = (b.BitCast if _is_float(source) else b.Cast)(x, to=int(_unsigned(old)))
    if old != new:
        leading, last = b.Shape(bits, end=-1), b.Div(b.Mul(b.Shape(bits, start=-1), old), new)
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
