"""The step, which is the unit that a loaded model runs, and the base classes for our nodes' steps."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic

import numpy as np
import onnx_ir as ir

import oddconv.kernels  # noqa: F401 (which lists the kernels)
from oddconv.base.checks import Array, Attribute, AttributeValues, Shape
from oddconv.dispatch.binding import Operands
from oddconv.dispatch.caller import Caller
from oddconv.dispatch.frame import Frame
from oddconv.models.onnx_tools import graphs
from oddconv.models.schema import A
from oddconv.ops.operator import Operator, Problem


class Step:
    """One of our nodes, or a run of standard ones, ready to run. Threads may share it.

    `run` takes an array for each of `reads`, and gives one for each of `writes`.
    """

    name: str
    op: str
    label: str
    reads: Sequence[ir.Value]
    writes: Sequence[ir.Value]
    fresh: ClassVar[bool] = True  # whether its results share memory with nothing else

    def run(self, *arrays: Any) -> Sequence[Any]:
        raise NotImplementedError


class NodeStep(Step, Generic[A]):
    """Runs one node of ours."""

    def __init__(self, node: ir.Node, attrs: A) -> None:
        self.name = str(node.name)
        self.op = node.op_type
        self.label = graphs.label(node)
        self.attrs = attrs
        self.reads = list(graphs.operands(node).values())
        self.writes = node.outputs


class _NodeCaller(Caller):
    """A `Caller` that also passes each new problem to the node's own `check`."""

    def __init__(self, operator: Operator, constants: Mapping[str, Array], check: Callable[[Problem], None]) -> None:
        super().__init__(operator, constants)
        self._check = check

    def problem(self, operands: Operands, attributes: AttributeValues, frame: Frame, traced: bool = False) -> Problem:
        problem = super().problem(operands, attributes, frame)
        self._check(problem)
        return problem


class OperatorStep(NodeStep[A]):
    """A step that calls one of our operators. A constant weight or bias is bound once, so that a kernel may pack it."""

    operator: ClassVar[Operator]

    def __init__(self, node: ir.Node, attrs: A) -> None:
        super().__init__(node, attrs)
        given = graphs.operands(node)
        known = {name: graphs.constant(given.get(name)) for name in ("weight", "bias")}
        self._constants = {name: self.arranged(name, array) for name, array in known.items() if array is not None}
        self._names = [name for name in given if name not in self._constants]
        self.reads = [given[name] for name in self._names]
        self._call = _NodeCaller(self.operator, self._constants, self.check)

    @functools.cached_property
    def widened(self) -> "OperatorStep[A]":
        """A copy of this step with float32 constants, for float16 features that were promoted to float32."""
        twin = copy.copy(self)
        twin._constants = {name: array.astype(np.float32) for name, array in self._constants.items()}
        twin._call = _NodeCaller(self.operator, twin._constants, self.check)
        return twin

    def arranged(self, name: str, array: Array) -> Any:
        """Convert the node's input `name` to the layout or type that the operator takes."""
        return array

    def attributes(self, operands: dict[str, Array]) -> dict[str, Attribute]:
        """The keyword attributes to call the operator with. An override may also rewrite `operands` in place."""
        raise NotImplementedError

    def check(self, problem: Any) -> None:
        """Raise ValueError if the node's group counts differ from those that the operands' shapes imply."""

    def result(self, y: Array) -> Array:
        """Convert the operator's result to the layout of the node's output."""
        return y

    def out_shape(self, operands: dict[str, Array], attributes: dict[str, Attribute]) -> Shape:
        """The result's shape. Only a node that takes a residual needs this."""
        raise NotImplementedError

    def run(self, *arrays: Array) -> Sequence[Array]:
        given = dict(zip(self._names, arrays, strict=True))
        operands = {**{name: self.arranged(name, array) for name, array in given.items()}, **self._constants}
        attributes = self.attributes(operands)
        residual = operands.pop("residual", None)
        if residual is None:
            return (self.result(self._call(operands, attributes)),)
        if residual.shape == self.out_shape(operands, attributes):
            return (self.result(self._call({**operands, "residual": residual}, attributes)),)
        if next(iter(operands.values())).dtype == np.float16:  # so that the broadcast sum is rounded only once
            wide = [x.astype(np.float32) if getattr(x, "dtype", None) == np.float16 else x for x in arrays]
            return (OperatorStep.run(self.widened, *wide)[0].astype(np.float16),)
        y = self.result(self._call(operands, {**attributes, "relu": False}))  # the residual is broadcast
        y = np.ascontiguousarray(y + given["residual"], y.dtype)
        return (np.maximum(y, 0, out=y) if attributes["relu"] else y,)


def expect_count(name: str, declared: int, found: int) -> None:
    """Raise if a group count that a node declares differs from the one that its operands have."""
    if declared != found:
        raise ValueError(f"the attribute {name} is {declared}, but the operands' shapes mean {found}")
