"""What an operator's definition consists of.

Its kernels' keys, the reference kernel, the gradient operator, PyTorch's op, `doctor`'s self-check and the kernel
tests are all derived from a definition. Making one is all it takes for them to find it.
"""

import importlib
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, Generic, NamedTuple, Protocol, cast

from typing_extensions import TypeVar

from oddconv import ops
from oddconv.base.checks import AttributeValues, Shape, expect_shape
from oddconv.base.drawing import Draw, Sample
from oddconv.ops.indices import Indices


class Problem(Protocol):
    """A frozen, validated description of one call."""

    @property
    def dtype(self) -> str: ...

    @property
    def work(self) -> int:
        """Roughly the number of multiply-adds."""

    @property
    def spec(self) -> Hashable:
        """The problem without its sizes. A built-in kernel is chosen and created from this alone."""

    def __hash__(self) -> int: ...


# One operator's own class of problem. `Operator`, `Call` and `Program` with no argument stand for any operator's.
P_co = TypeVar("P_co", bound=Problem, default=Problem, covariant=True)
P = TypeVar("P", bound=Problem, default=Problem)


def changed(problem: P, **fields: object) -> P:
    """A copy of a definition's problem, which is a dataclass, with other values in some fields."""
    return replace(problem, **fields)  # type: ignore[type-var]


class Role(Enum):
    """What kind of data an operand is, which decides its dtype and whether it has a gradient."""

    DIFFERENTIABLE = "floats with a gradient"
    ADDEND = "floats that are only added to the result, so that no gradient kernel reads them"
    CONSTANT = "floats with no gradient"
    FUSED = "floats of the epilogue, which only inference passes"
    INDEX = "integers"


class Operand(NamedTuple):
    """One input array of an operator.

    If its size on `rows_axis` changes from call to call, `rows` names the problem's field that holds that size.
    """

    name: str
    role: Role = Role.DIFFERENTIABLE
    optional: bool = False
    rows: str | None = None
    rows_axis: int = 0
    holder: type[Indices] | None = None  # built-in kernels get the array in one of these
    default: str | None = None  # the operand that stands in for this one if it is left out


class Output(NamedTuple):
    """One result of an operator. `shape` computes its shape from the problem.

    A size of None depends on the data. With no `dtype`, an output has the problem's dtype and memory order.
    """

    name: str
    shape: Callable[[Any], tuple[int | None, ...]] = lambda problem: problem.out_shape
    dtype: str | None = None
    rows: str | None = None

    def known_shape(self, problem: Problem) -> Shape:
        """The shape of an output that has no size of None."""
        return cast(Shape, self.shape(problem))


@dataclass(frozen=True, eq=False)
class Operator(Generic[P_co]):
    """An operator's definition: its operands and outputs, their validation, a reference and test samples.

    A kernel returns its output, or a tuple of several. A gradient's kernel returns a dict of those in `wrt`.

    `describe` validates a call and returns its problem. It takes by name the shape of each operand that is not
    fused, the attributes, the first operand's `dtype`, and `channels_last=True` if that is its memory order.
    `attributes` gives their types as PyTorch's schemas spell them.
    """

    name: str
    kernels: str  # the package, under `kernels.cpu` and under `kernels.gpu`
    operands: tuple[Operand, ...]
    attributes: Mapping[str, str]
    describe: Callable[..., P_co]
    reference: Callable[..., Any]
    sample: Callable[[Draw], Sample]  # an awkward case
    usual: Callable[[Draw, int], Iterable[Sample]]  # the cases that real models have, at a channel count
    gradients: Callable[..., Any] | None = None  # the reference for them
    # What a FLOP counter counts if the operator has a gradient: the multiply-adds of the forward pass. It takes the
    # problem, and a function from the name of an index operand to how many of its entries name a row.
    multiply_adds: Callable[[P_co, Callable[[str], int]], int] = lambda problem, pairs: problem.work
    outputs: tuple[Output, ...] = (Output("out"),)
    layout: str = "dense"
    reads_device: bool = False  # whether a GPU kernel makes the host wait for values, which no CUDA graph can hold
    outline: Callable[..., P_co] | None = None  # `describe` for tracing, if that cannot take symbols for sizes
    forward: "Operator[P_co] | None" = None  # whose gradient this is

    def __post_init__(self) -> None:
        _defined[self.name] = self
        if self.gradients is not None:
            self.gradient  # noqa: B018 (defines it)

    @cached_property
    def gradient(self) -> "Operator[P_co]":
        """The operator `<name>_grad`. It takes `grad` for the first float output, and `<output>_grad` for others."""
        if self.gradients is None:
            raise TypeError(f"{self.name} has no gradient")
        grads = [Operand(name, Role.CONSTANT, rows=output.rows) for name, output in self.output_grads.items()]
        read = [operand for operand in self.operands if operand.role not in (Role.ADDEND, Role.FUSED)]
        return replace(
            self,
            name=f"{self.name}_grad",
            operands=(*read, *grads),
            reference=self.gradients,
            gradients=None,
            forward=self,
        )

    @cached_property
    def output_grads(self) -> dict[str, Output]:
        floats = [output for output in self.outputs if output.dtype is None]
        return {f"{output.name}_grad" if i else "grad": output for i, output in enumerate(floats)}

    def named(self, *roles: Role) -> list[str]:
        return [operand.name for operand in self.operands if operand.role in roles]

    def by_name(self, result: object) -> dict[str, Any]:
        """A kernel's result as its outputs by name, or for a gradient's kernel as the gradients by operand."""
        if isinstance(result, dict):
            return result
        parts = result if isinstance(result, tuple) else (result,)
        return {output.name: part for output, part in zip(self.outputs, parts, strict=True)}

    def row_counts(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """The problem's fields that count rows, for a call whose given operands have these shapes."""
        counts = {}
        for operand in self.operands:
            source = operand.name if operand.name in shapes else operand.default
            if operand.rows and source:
                counts[operand.rows] = shapes[source][operand.rows_axis]
        return counts

    def problem(
        self,
        shapes: Mapping[str, Shape | None],
        attributes: AttributeValues,
        dtype: str,
        channels_last: bool = False,
        traced: bool = False,
    ) -> P_co:
        """Validate a call whose operands have these shapes. One that is left out is None or absent."""
        for operand in self.operands:
            if not operand.optional and shapes.get(operand.name) is None:
                raise TypeError(f"{operand.name} must be an array, got None")
        described = (self.forward or self).operands
        given = {operand.name: shapes.get(operand.name) for operand in described if operand.role is not Role.FUSED}
        order = {"channels_last": True} if channels_last else {}
        describe = self.outline if traced and self.outline else self.describe
        problem = describe(**given, **{**order, **attributes}, dtype=dtype)
        for name in self.named(Role.FUSED):
            out_shape = self.outputs[0].known_shape(problem)
            if name == "residual":
                expect_shape(name, shapes.get(name), out_shape, "that of the result")
            else:
                expect_shape(name, shapes.get(name), out_shape[1:2], "one value per output channel")
        if self.forward is not None:
            for name, output in self.output_grads.items():
                expect_shape(name, shapes[name], output.known_shape(problem), "that of the result")
        return problem


_defined: dict[str, Operator] = {}


def definitions() -> dict[str, Operator]:
    """Every operator by name, gradients included."""
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    return dict(_defined)


def definition(name: str) -> Operator | None:
    return _defined.get(name) or definitions().get(name)
