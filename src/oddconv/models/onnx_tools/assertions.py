"""Run-time assertions inside an ONNX graph. Their nodes are valid in every opset from 11."""

import onnx_ir as ir

from oddconv.models.onnx_tools.builder import Builder


def require(b: Builder, value: ir.Value, condition: ir.Value, message: str) -> ir.Value:
    """Pass the int64 `value` through a check: a run fails if `condition`, of one element, is false.

    ONNX has no assertion, so this scatters past the end of a tensor, in a node that has `message` in its name.
    """
    failed = b.Reshape(b.Cast(b.Not(condition), to=int(ir.DataType.INT64)), [1])
    zero = b.ScatterElements([0], failed, failed)
    b.added[-1].name = f"oddconv: {message}"
    return b.Add(value, b.Squeeze(zero))


def require_all(b: Builder, value: ir.Value, conditions: ir.Value, message: str) -> ir.Value:
    """Like `require`, for a tensor of any number of conditions, none included."""
    held = b.Reshape(b.Cast(conditions, to=int(ir.DataType.INT64)), [-1])
    return require(b, value, b.Equal(b.ReduceMin(b.Concat(held, [1], axis=0)), 1), message)
