"""The record that holds everything about one node, and the table of all records.

Each node's module in this package defines a `RECORD`. `records` discovers them, so there is no list to update.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeAlias

import onnx_ir as ir

from oddconv.models import nodes
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import OPSET, Builder
from oddconv.models.schema import A, Definition

Given: TypeAlias = dict[str, ir.Value]  # a node's inputs by name, without those that it leaves out
Inferred: TypeAlias = list[tuple[ir.DataType | None, graphs.Dims | None]]  # each output's dtype and shape, if known


@dataclass(frozen=True)
class NodeRecord(Generic[A]):
    """How to validate, infer, run and lower one kind of node. `A` is the class of its attributes.

    Attributes:
        definition: Its entry in `schema`. Inputs and attributes are checked against that before anything here runs.
        check: Raises ValueError for what the definition cannot rule out, such as attributes that disagree.
        floats: The inputs that must be float16, float32 or float64.
        infer: Gives the outputs' dtypes and shapes.
        step: Makes the object that runs the node in a loaded model.
        lower: Writes the node in standard ONNX, and returns the values that replace its outputs.
        opset: The lowest standard opset in which `lower` can do that.
        native: Records the node for `oddconv build`, and returns the values that replace its outputs. A node that has
            no native form is lowered.
    """

    definition: Definition[A]
    _: KW_ONLY
    check: Callable[[Given, A], None] = lambda given, attrs: None
    floats: tuple[str, ...] = ()
    infer: Callable[[Given, A], Inferred]
    step: Callable[[ir.Node, A], NodeStep[A]]
    lower: Callable[[Builder, Given, A], Sequence[ir.Value]]
    opset: Callable[[ir.Node], int] = lambda node: OPSET
    native: Callable[[NativeNode, Given, A], Sequence[ir.Value]] | None = None

    def read(self, node: ir.Node) -> tuple[Given, A]:
        """A node's inputs and attributes, as the functions above take them."""
        return graphs.operands(node), graphs.typed_attributes(node, self.definition)


@functools.cache
def records() -> dict[str, NodeRecord[Any]]:
    """Every node's record, by op type."""
    names = [module.name for module in pkgutil.iter_modules(nodes.__path__) if module.name not in ("record", "shared")]
    found = [importlib.import_module(f"{nodes.__name__}.{name}").RECORD for name in names]
    return {record.definition.op_type: record for record in found}
