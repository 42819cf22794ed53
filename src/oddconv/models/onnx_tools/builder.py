"""Writing nodes into an ONNX graph. Importers, passes and lowerings all build with this."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from oddconv.models import schema

OPSET = 19  # the first with DeformConv


class Builder:
    """Adds nodes to `graph`, at its end or just ahead of the node `before`.

    `b.Add(x, y)` and `b.Transpose(x, perm=[1, 0])` add standard nodes. An input is a value, None for one
    that is left out, or anything that `const` takes. An attribute that is None or an empty list is left out.
    """

    def __init__(self, graph: ir.Graph, before: ir.Node | None = None) -> None:
        self.graph = graph
        self._before = before
        self.added: list[ir.Node] = []

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes)[0]

    def node(
        self,
        op_type: str,
        inputs: Iterable[Any],
        attributes: dict[str, Any] | None = None,
        *,
        outputs: int = 1,
        domain: str = "",
    ) -> Sequence[ir.Value]:
        """Add any node, and return its outputs."""
        values = [item if item is None or isinstance(item, ir.Value) else self.const(item) for item in inputs]
        while values and values[-1] is None:
            values.pop()
        plain = {name: _plain(value) for name, value in (attributes or {}).items()}
        given = {name: value for name, value in plain.items() if value is not None}
        node = ir.node(op_type, values, given, domain=domain, num_outputs=outputs)
        if self._before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._before, node)
        self.added.append(node)
        return node.outputs

    def ours(
        self, definition: schema.Definition[schema.Attributes], *inputs: Any, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Add a node of the `oddconv` domain, and return its outputs."""
        return self.node(definition.op_type, inputs, attributes, outputs=len(definition.outputs), domain=schema.DOMAIN)

    def const(self, value: Any, dtype: DTypeLike | None = None) -> ir.Value:
        """A constant. An array keeps its dtype; Python integers become int64 and Python floats float32."""
        array = np.asarray(value, dtype)
        if dtype is None and not isinstance(value, np.ndarray | np.generic) and array.dtype.kind == "f":
            array = array.astype(np.float32 if array.size else np.int64)
        tensor = ir.tensor(np.asarray(array, order="C"))
        (out,) = self.node("Constant", [], {"value": tensor})
        out.const_value = tensor
        out.dtype = tensor.dtype
        out.shape = ir.Shape(array.shape)
        return out

    def like(self, number: Any, other: ir.Value) -> ir.Value:
        """A constant in the dtype of `other`."""
        if other.dtype is not None:
            return self.const(number, other.dtype.numpy())
        return self.CastLike(np.asarray(number), other)


def _plain(value: Any) -> Any:
    if isinstance(value, bool | np.generic):
        return int(value) if isinstance(value, bool | np.bool_) else value.item()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value] or None
    return ir.tensor(value) if isinstance(value, np.ndarray) else value


def new_model() -> ir.Model:
    """An empty model that takes standard nodes of `OPSET`, and ours."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET, schema.DOMAIN: schema.FIRST_VERSION}, name="main")
    return ir.Model(graph, ir_version=10, producer_name="oddconv")
