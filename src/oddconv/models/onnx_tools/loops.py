"""Writing an ONNX `Loop` whose body is a Python function."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from oddconv.models.onnx_tools.builder import Builder


class Turn(NamedTuple):
    """What one pass of a loop's body gives."""

    state: Sequence[ir.Value] = ()
    again: ir.Value | None = None  # whether to go on; None for always
    stacked: Sequence[ir.Value] = ()  # values of one shape in every pass, which gain a first axis


def loop(
    b: Builder,
    body: Callable[[Builder, ir.Value, Sequence[ir.Value]], Turn],
    dtypes: Sequence[ir.DataType],
    *,
    initial: Sequence[ir.Value] = (),
    count: ir.Value | None = None,
    condition: ir.Value | None = None,
) -> Sequence[ir.Value]:
    """Repeat `body(b, number, state)`, and return the last state and then the stacked values, which have `dtypes`.

    It runs at most `count` times, and not at all if `condition` is false. Both are scalars.
    """
    number = ir.Value(type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
    going = ir.Value(type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([]))
    state = [ir.Value(type=ir.TensorType(dtype)) for dtype in dtypes[: len(initial)]]
    inner = Builder(ir.Graph([number, going, *state], [], nodes=[], name="body"))
    turn = body(inner, number, state)
    results = [going if turn.again is None else turn.again, *turn.state, *turn.stacked]
    for result, dtype in zip(results, [ir.DataType.BOOL, *dtypes], strict=True):
        inner.graph.outputs.append(inner.Identity(result))
        inner.graph.outputs[-1].type = ir.TensorType(dtype)
    inputs = [count, np.array(True) if condition is None else condition, *initial]
    outputs = b.node("Loop", inputs, {"body": inner.graph}, outputs=len(dtypes))
    for output, dtype in zip(outputs, dtypes, strict=True):
        output.type = ir.TensorType(dtype)
    return outputs
