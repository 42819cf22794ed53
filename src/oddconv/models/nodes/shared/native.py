"""What a node's native form is written with: the node as `oddconv build` puts it in the library.

A native form records a `Plan` from the shapes of the node's inputs to its outputs. Sizes that stay free, such as an
image's or a row count, are `base.sizes`. Constant inputs go into the library, and the rest come from ONNX Runtime.

    def native(n: NativeNode, given: Given, attrs: GateAttributes) -> Sequence[ir.Value]:
        features = n.input("features", given["features"], (None, channels))
        gate = n.input("gate", given["gate"], features.shape[:1])
        return n.finish(n.call(GATE, {"features": features, "gate": gate}, {})["out"])
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

import oddconv.kernels  # noqa: F401 (which lists the kernels)
from oddconv.base.checks import Array, Attribute
from oddconv.base.sizes import Size, Variable, assuming, equal
from oddconv.dispatch import registry
from oddconv.dispatch.binding import Bindable, Call
from oddconv.dispatch.frame import ARRAYS, Layout
from oddconv.dispatch.kernel import Constants
from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.runtime import plan
from oddconv.kernels.cpu.runtime.plan import Constant, Plan, Step
from oddconv.kernels.cpu.runtime.views import View, itemsize
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder
from oddconv.ops.operator import Operator, Role

DOMAIN = "oddconv.built"


class NoNativeForm(ValueError):
    """Why a sound node cannot run in the library. It is then lowered, and the user is told."""


class NativeInput(NamedTuple):
    """A tensor that ONNX Runtime hands over, and the variables that get its address and its sizes."""

    name: str
    value: ir.Value
    dtype: str
    address: Variable
    shape: tuple[Variable, ...]


class NativeNode:
    """One node of the built model, as it is recorded.

    Attributes:
        b: Adds standard nodes. Those added after `finish` may read its results.
        plan: Takes launches and checks. Of its outputs, those that `finish` is not given become temporaries.
        inputs: In the node's order.
        outputs: The names of the plan's outputs, in the node's order.
        node: The new node, once `finish` has added it.
    """

    def __init__(self, source: ir.Node) -> None:
        self.b = Builder(graphs.owner(source), source)
        self.plan = Plan()
        self.inputs: list[NativeInput] = []
        self.outputs: list[str] = []
        self.node: ir.Node | None = None
        self.label = graphs.label(source)
        self._source = source
        self._constants: dict[tuple[int, ...], Constants] = {}  # so that calls on one weight share its packed copy

    def input(self, name: str, value: ir.Value, shape: Sequence[int | None]) -> View:
        """A dense input, whose shape each call checks. None is any size. float16 arrives as float32."""
        if value.dtype is None:
            raise NoNativeForm(f"the dtype of its {name} cannot be inferred; declare it in the graph's value_info")
        dtype = ir.DataType.FLOAT if value.dtype == ir.DataType.FLOAT16 else value.dtype
        known = graphs.constant(value)
        if known is None:
            if dtype != value.dtype:
                value = self.b.Cast(value, to=int(dtype))
                value.dtype = dtype
            sizes = tuple(Variable(f"{name}.shape[{axis}]") for axis in range(len(shape)))
            self.inputs.append(NativeInput(name, value, dtype.numpy().name, Variable(name), sizes))
            view = View.dense(self.inputs[-1].address, sizes, dtype.numpy().name)
        elif known.ndim == len(shape):
            view = self.plan.constant(known.astype(dtype.numpy(), copy=False))
        else:
            raise ValueError(f"its {name} must have {len(shape)} axes, got the shape {known.shape}")
        expected = tuple(found if wanted is None else wanted for wanted, found in zip(shape, view.shape, strict=True))
        fits = 1
        for wanted, found in zip(expected, view.shape, strict=True):
            fits &= equal(wanted, found)
        braces = ", ".join(["{}"] * len(shape))
        self.plan.require(fits, f"{name} must have shape [{braces}], got [{braces}]", *expected, *view.shape)
        return View.dense(view.start, view.shape if known is not None else expected, view.dtype)

    def fixed_input(self, name: str, value: ir.Value) -> View:
        """An input whose whole shape the graph fixes, as it does a weight's."""
        shape = graphs.fixed(graphs.dims(value))
        if shape is None:
            raise NoNativeForm(f"the shape of its {name} must be fixed in the graph; declare it in the value_info")
        return self.input(name, value, shape)

    def call(
        self,
        operator: Operator,
        operands: Mapping[str, View],
        attributes: Mapping[str, Attribute],
        into: Mapping[str, View] | None = None,
    ) -> dict[str, View]:
        """Record a call of an operator's `Planned` kernel, and return its outputs. `into` has room for any of them."""
        from oddconv.kernels.cpu.runtime.program import Planned

        shapes = {name: view.shape for name, view in operands.items()}
        dtype = next(iter(operands.values())).dtype
        with assuming() as faults:
            problem = operator.problem(shapes, attributes, dtype)
            kernel = registry.choose(registry.Key(operator.name, "cpu", operator.layout), problem).kernel
            bound = kernel.bound(problem.spec, None) if isinstance(kernel, Bindable) else None
        if not isinstance(bound, Planned):
            raise NoNativeForm(f"its kernel, {kernel.name!r}, has no native form")
        first, shape = next(iter(shapes.items()))
        message = f"{first} of shape [{', '.join(['{}'] * len(shape))}] is too small or too large for this layer"
        for fault in dict.fromkeys(faults):
            self.plan.require(equal(fault, 0), message, *shape)
        constants = Constants({name: x for name, view in operands.items() if (x := _values(view)) is not None})
        constants = self._constants.setdefault(tuple(operands[name].start for name in constants), constants)
        layouts = {name: Layout(view.shape, view.steps, view.dtype) for name, view in operands.items()}
        program = bound.record(Call(operator, problem, layouts, None, ARRAYS, Team(plan.TEAM, False, None), constants))
        for name, address, copy in program.inputs:
            if copy is not None and name not in constants:
                raise NoNativeForm(f"its {name} is {operands[name].dtype}, but must be {copy[0]}")
            view = operands[name] if copy is None else self.plan.constant(_stored(constants[name], *copy))
            self.plan.let(address, view.start)
        given = {name: operands[name].start for name in operator.named(Role.INDEX) if name in operands}
        return self.include(program.plan, given | operator.row_counts(shapes), into)

    def include(
        self, inner: Plan, arguments: Mapping[str, int], into: Mapping[str, View] | None = None
    ) -> dict[str, View]:
        """Record another plan's steps with these arguments, and return its outputs. `into` has room for any of them."""
        for name, variable in inner.arguments.items():
            self.plan.let(variable, arguments[name])
        outputs = {}

        def placed(step: Step) -> list[Step]:
            if not isinstance(step, plan.Output):
                return [step]
            outputs[step.name] = View.dense(step.address, step.shape, step.dtype)
            return [plan.Let(step.address, into[step.name].start)] if into and step.name in into else [step]

        self.plan.steps += plan.replaced(inner.steps, placed)
        return outputs

    def finish(self, *results: View) -> Sequence[ir.Value]:
        """Add the node, whose outputs are these outputs of the plan. Every call must reach each of them once."""
        self.outputs = [f"output {number}" for number in range(len(results))]
        named = {view.start: (name, view.shape) for name, view in zip(self.outputs, results, strict=True)}

        def kept(step: Step) -> list[Step]:
            if not isinstance(step, plan.Output):
                return [step]
            if step.address in named:
                return [plan.Output(step.address, *named[step.address], step.dtype)]
            return [plan.Allocate(step.address, math.prod(step.shape) * itemsize(step.dtype))]

        self.plan.steps = plan.replaced(self.plan.steps, kept)
        inputs = [each.value for each in self.inputs]
        values = self.b.node(self._source.op_type, inputs, outputs=len(results), domain=DOMAIN)
        for value, view in zip(values, results, strict=True):
            value.dtype = ir.DataType.from_numpy(np.dtype(view.dtype))
            value.shape = ir.Shape([None if isinstance(size, Size) else size for size in view.shape])
        self.node = values[0].producer()
        return values


def _values(view: View) -> Array | None:
    """The array behind a view of a whole constant."""
    if isinstance(view.start, Constant) and view.is_dense():
        return view.start.values.reshape(view.shape)
    return None


def _stored(values: Array, dtype: str, channels_last: bool) -> Array:
    return np.ascontiguousarray(np.moveaxis(values, 1, -1) if channels_last else values, dtype)
