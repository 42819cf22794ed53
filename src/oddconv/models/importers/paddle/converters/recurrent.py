"""LSTM, GRU and plain recurrent layers, which Paddle exports as one op."""

from typing import Any, NamedTuple

import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.table import Result, converts
from oddconv.models.importers.paddle.values import TypedBuilder


class _Cell(NamedTuple):
    op_type: str
    gates: list[int]  # Paddle's gate for each of ONNX's
    states: int
    activation: str | None = None


_CELLS = {
    "LSTM": _Cell("LSTM", [0, 3, 1, 2], 2),
    "GRU": _Cell("GRU", [1, 0, 2], 1),
    "RNN_TANH": _Cell("RNN", [0], 1, "Tanh"),
    "RNN_RELU": _Cell("RNN", [0], 1, "Relu"),
}


@converts("rnn", "Input PreState WeightList SequenceLength DropoutState", "Out DropoutState State")
def rnn(op: OpCall) -> Result:
    """`rnn`, as one ONNX `LSTM`, `GRU` or `RNN` node for each layer.

    The input is [steps, N, C], and each state [layers * directions, N, hidden]. `WeightList` has the input and hidden
    weights of each layer and direction in turn, and then their biases likewise.
    """
    b = op.b
    x = op.tensor("Input")
    cell = _CELLS[op.choice(list(_CELLS), "mode")]
    op.ignore("input_size", "seed", "DropoutState")
    layers = op.integer("num_layers", least=1)
    hidden = op.integer("hidden_size", least=1)
    if op.number("dropout_prob", default=0) and layers > 1 and not op.flag("is_test"):
        raise ValueError("it is in training mode; call eval() before exporting")
    directions = 1 + op.flag("is_bidirec")
    initial = op.tensors("PreState")
    weights = op.tensors("WeightList")
    if (len(initial), len(weights)) != (needed := (cell.states, 4 * layers * directions)):
        raise ValueError(f"it needs {needed[0]} states and {needed[1]} weights, not {len(initial)} and {len(weights)}")
    given = op.optional("SequenceLength")
    lengths = None if given is None else b.cast(given, DataType.INT32)
    settings: dict[str, Any] = {
        "hidden_size": hidden,
        "direction": "bidirectional" if directions == 2 else "forward",
        "activations": cell.activation and [cell.activation] * directions,
        "linear_before_reset": 1 if cell.op_type == "GRU" else None,
    }
    finals = []
    for layer in range(layers):
        first = layer * directions
        end = (layer + 1) * directions
        matrices, biases = (weights[half + 2 * first : half + 2 * end] for half in (0, len(weights) // 2))
        packed = [_packed(b, part, cell, hidden) for part in (matrices[0::2], matrices[1::2], biases)]
        states = [b.Slice(state, [first], [end]) for state in initial]
        operands = [x, *packed[:2], b.Reshape(packed[2], [directions, -1]), lengths, *states]
        y, *after = b.node(cell.op_type, operands, settings, outputs=1 + cell.states)
        if lengths is not None:  # an empty sequence keeps its state, where ONNX Runtime gives zeros
            ran = b.Unsqueeze(b.cast(lengths, DataType.BOOL), [1])
            after = [b.Where(ran, new, old) for new, old in zip(after, states, strict=True)]
        x = b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, directions * hidden])
        finals.append(after)
    return x, None, [b.Concat(*by_layer, axis=0) for by_layer in zip(*finals, strict=True)]


def _packed(b: TypedBuilder, tensors: list[ir.Value], cell: _Cell, hidden: int) -> ir.Value:
    """[tensors, gates * hidden, columns], with the gates in ONNX's order."""
    by_gate = b.Reshape(b.Concat(*tensors, axis=0), [len(tensors), len(cell.gates), hidden, -1])
    return b.Reshape(b.Gather(by_gate, cell.gates, axis=1), [len(tensors), len(cell.gates) * hidden, -1])
