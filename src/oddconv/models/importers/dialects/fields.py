"""Reading a foreign node's inputs and attributes, with errors in the foreign names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Shape, integers
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder

REQUIRED: Any = object()

# With these, TensorRT's parser finds a node's plug-in. `im2col_step` sizes a buffer wherever it appears.
_NEVER_WITH_EFFECT = ("name", "version", "namespace", "plugin_version", "plugin_namespace", "im2col_step")


def inputs(node: ir.Node, *names: str) -> list[Any]:
    """The node's inputs, one for each name. One that ends in "?" is optional: None if absent or an empty constant."""
    values = graphs.padded_inputs(node, len(names))
    missing = any(value is None for name, value in zip(names, values, strict=True) if not name.endswith("?"))
    if missing or any(value is not None for value in node.inputs[len(names) :]):
        raise ValueError(f"it takes the inputs ({', '.join(names)}), but has {sum(map(bool, node.inputs))}")
    return [None if name.endswith("?") and _is_empty(v) else v for name, v in zip(names, values, strict=True)]


def _is_empty(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and value.const_value.size == 0


class Fields:
    """A node's attributes. It notes which of them were read, so that any other can be refused."""

    def __init__(self, source: ir.Node | Mapping[str, Any]) -> None:
        self._values = graphs.attributes(source) if isinstance(source, ir.Node) else source
        self._read: set[str] = source.meta.setdefault("read", set()) if isinstance(source, ir.Node) else set()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, default: Any = REQUIRED) -> Any:
        self._read.add(name)
        value = self._values.get(name, default)
        if value is REQUIRED:
            raise ValueError(f"the attribute {name} is required")
        return value

    def ints(self, name: str, default: Any = REQUIRED, *, lengths: Sequence[int] = ()) -> Shape:
        values = integers(name, self.get(name, default))
        if lengths and len(values) not in lengths:
            raise ValueError(f"{name} must hold {' or '.join(map(str, lengths))} integers, got {list(values)}")
        return values

    def integer(self, name: str, default: Any = REQUIRED) -> int:
        return self.ints(name, default, lengths=[1])[0]

    def per_axis(self, name: str, default: Any = REQUIRED, rank: int = 2) -> Shape:
        """An attribute with one integer for each of `rank` axes. A lone integer is repeated."""
        values = self.ints(name, default, lengths=sorted({1, rank}))
        return values * (rank // len(values))

    def only(self, name: str, *supported: Any) -> Any:
        """An attribute that must have one of the `supported` values, of which the first is the default."""
        value = self.get(name, supported[0])
        if value not in supported:
            raise ValueError(f"{name}={value!r} is not supported, only {' or '.join(map(repr, supported))}")
        return value

    def without_effect(self, *names: str) -> None:
        """Accept attributes that are known to change no result of this kind of node."""
        self._read.update(names)

    def refuse_unread(self) -> None:
        """Raise ValueError if the node has an attribute that its translation did not read."""
        if unread := sorted(set(self._values) - self._read - set(_NEVER_WITH_EFFECT)):
            raise ValueError(
                f"its dialect does not define the attributes {unread}, which may change its result. Remove them if "
                "they do not, or translate the node with oddconv.register_dialect"
            )


def sparse_weight(b: Builder, weight: ir.Value) -> ir.Value:
    """Rearrange a weight from spconv's [M, *kernel, C] to our [taps, C, M]."""
    shape = b.Shape(weight)
    flat = b.Concat(b.Gather(shape, [0]), np.array([-1]), b.Gather(shape, [-1]), axis=0)
    return b.Transpose(b.Reshape(weight, flat), perm=[1, 2, 0])
