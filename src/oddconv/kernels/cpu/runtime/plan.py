"""A plan: the steps of one call of a kernel, recorded once and carried out any number of times.

The steps allocate memory, launch tasks, read what those wrote, check conditions and skip ahead. Their numbers and
addresses are ints or `base.sizes`, so a plan need hold no size and no address. It then goes two ways:

    Plan -> `assembly` -> instructions -> the `planner`, a compiled function -> `executor`, in Python
                                                                             -> `oddconv.native`, in C

This one counts the positive rows of a column, and lists them in an output of just that length:

    plan = Plan()
    rows = plan.argument("rows")
    total = plan.temporary((1,), "int64")
    plan.launch(count, v, Count(plan.argument("x"), rows, total), tasks=1, work=rows)
    found = plan.output("found", (plan.read(total),), "int32")
    plan.launch(collect, v, Collect(plan.argument("x"), rows, found), tasks=1, work=rows)
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.base.sizes import Size, Variable
from oddconv.kernels.cpu.runtime.views import View, itemsize

if TYPE_CHECKING:
    from oddconv.kernels.cpu.compiler.native import Variant

Task: TypeAlias = Callable[..., None]
Fields: TypeAlias = tuple[object, ...]  # a NamedTuple

TEAM = Variable("team")  # the most threads that a launch may get


class Constant(Size):
    """The address of a contiguous array that the plan keeps."""

    def __init__(self, values: Array) -> None:
        super().__init__()
        self.values = values


class Allocate(NamedTuple):
    address: Variable
    size: int  # in bytes


class Output(NamedTuple):
    address: Variable
    name: str
    shape: Shape
    dtype: str


class Launch(NamedTuple):
    task: Task
    v: "Variant"
    job: Fields
    scratch: Fields | None
    tasks: int
    work: int


class Read(NamedTuple):
    value: Variable
    address: int
    dtype: str


class Write(NamedTuple):
    address: int
    value: int


class Let(NamedTuple):
    variable: Variable
    value: int


class Require(NamedTuple):
    condition: int
    message: str
    values: Shape


class When(NamedTuple):
    condition: int
    steps: list["Step"]


class Repeat(NamedTuple):
    counter: Variable
    times: int
    steps: list["Step"]


Step: TypeAlias = Allocate | Output | Launch | Read | Write | Let | Require | When | Repeat


class Plan:
    """Records steps. Nothing runs and nothing is compiled until an executor needs it."""

    def __init__(self) -> None:
        self.arguments: dict[str, Variable] = {}
        self.steps: list[Step] = []

    def argument(self, name: str) -> Variable:
        """A number or an address that each call gives by name."""
        if name not in self.arguments:
            self.arguments[name] = Variable(name)
        return self.arguments[name]

    def constant(self, values: Array) -> View:
        """An array that is the same in every call."""
        kept = np.asarray(values, order="C")
        return View.dense(Constant(kept), kept.shape, kept.dtype.name)

    def integers(self, values: Sequence[int]) -> View:
        """An int64 array of these sizes."""
        if not any(isinstance(value, Size) for value in values):
            return self.constant(np.array(values, np.int64))
        view = self.temporary((len(values),), "int64")
        self.steps += [Write(view.start + 8 * i, value) for i, value in enumerate(values)]
        return view

    def temporary(self, shape: Shape, dtype: str, channels_last: bool = False) -> View:
        """An uninitialised array that lasts for the call, and starts on a cache line."""
        address = Variable("temporary")
        self.steps.append(Allocate(address, math.prod(shape) * itemsize(dtype)))
        return View.dense(address, shape, dtype, channels_last)

    def output(self, name: str, shape: Shape, dtype: str) -> View:
        """An uninitialised row-major array that the call returns."""
        address = Variable(name)
        self.steps.append(Output(address, name, shape, dtype))
        return View.dense(address, shape, dtype)

    def launch(
        self, task: Task, v: "Variant", job: Fields, *, tasks: int, work: int, scratch: Fields | None = None
    ) -> None:
        """Run `task` for every index below `tasks`, and wait for them all. `work` is their cost in multiply-adds.

        A field of `job` is a number, a `Size`, None for a null pointer, a `View`, a contiguous array, or a NamedTuple
        of those. `scratch` is the task's own NamedTuple, with the number of elements in place of each pointer.
        """
        self.steps.append(Launch(task, v, job, scratch, tasks, work))

    def read(self, view: View, index: int = 0) -> int:
        """An element of a contiguous int32 or int64 array, as it is at this step."""
        value = Variable("element")
        self.steps.append(Read(value, view.start + index * view.itemsize, view.dtype))
        return value

    def let(self, variable: Variable, value: int) -> None:
        """Set a variable, to carry a value out of a `when`. A formula sees what it holds where the formula is used."""
        self.steps.append(Let(variable, value))

    def require(self, condition: int, message: str, *values: int) -> None:
        """End the call with an error unless the condition holds. Each {} in `message` shows one of `values`."""
        if isinstance(condition, Size) or not condition:
            self.steps.append(Require(condition, message, values))

    @contextmanager
    def when(self, condition: int) -> Iterator[None]:
        """The steps of a `with` block run only if the condition is not 0. If not, what they would set stays 0."""
        outer = self.steps
        self.steps = []
        try:
            yield
            if isinstance(condition, Size):
                outer.append(When(condition, self.steps))
            elif condition:
                outer += self.steps
        finally:
            self.steps = outer

    @contextmanager
    def repeat(self, times: int) -> Iterator[int]:
        """The steps of a `with` block run so many times. It gives their count so far. Allocate before the block."""
        outer = self.steps
        self.steps = []
        counter = Variable("counter")
        try:
            yield counter
            outer.append(Repeat(counter, times, self.steps))
        finally:
            self.steps = outer


def replaced(steps: Sequence[Step], replace: Callable[[Step], Sequence[Step]]) -> list[Step]:
    """The steps, with any others in the place of each, inside a `when` or a `repeat` too."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, When | Repeat):
            result.append(step._replace(steps=replaced(step.steps, replace)))
        else:
            result += replace(step)
    return result
