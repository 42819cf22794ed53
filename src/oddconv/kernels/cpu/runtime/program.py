"""A kernel's plan together with its operands: their layouts going in, and their framework's arrays coming out."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple

import numpy as np

from oddconv.base.checks import ITEMSIZE, Array, Shape
from oddconv.base.memory import address_of, channels_to_front
from oddconv.base.sizes import Variable
from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.dispatch.options import team
from oddconv.kernels.cpu.compiler.halves import readable_halves
from oddconv.kernels.cpu.compiler.native import Variant
from oddconv.kernels.cpu.runtime import buffers
from oddconv.kernels.cpu.runtime.executor import Block, Executor
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View
from oddconv.ops.operator import P, P_co


class Input(NamedTuple):
    name: str
    address: Variable
    copy: tuple[str, bool] | None  # its dtype and whether it is channels-last; None if it is read where it is


class _Output(NamedTuple):
    name: str
    address: Variable
    rows: Variable | None  # a row count, which comes before the shape
    stored_shape: Shape
    channels_last: bool
    dtype: str
    plain: bool  # whether the framework can make it itself


class _Ready(NamedTuple):
    """A program at its first call, with places in the block for its variables."""

    executor: Executor
    blank: Block
    inputs: list[tuple[str, int, tuple[str, bool] | None]]
    # Name, place, the place of the row count, shape, order, dtype (uint16 stands for bfloat16), and the row count from
    # which it is too large to leave to the framework's allocator.
    outputs: list[tuple[str, int, int | None, Shape, bool, np.dtype, int]]


class Program(Generic[P_co]):
    """A kernel's launches for one layout of its operands: recorded once, then called like a function.

    `operand`, `output`, `temporary` and `late` declare the arrays and numbers, and return stand-ins to put in a job.
    `launch` records a task, and `plan` takes any other step. Calling the program fills in the pointers, allocates the
    outputs and carries out the plan.

    Floats are of the variant's dtype by default. Threads may share a program: each call has its own memory.
    """

    def __init__(self, call: Call[P_co], v: Variant) -> None:
        self.call = call
        self.v = v
        self.plan = Plan()
        self.launch = self.plan.launch
        self.fixed = self.plan.constant
        self.inputs: list[Input] = []
        self._outputs: list[_Output] = []
        self._converted: list[tuple[str, str]] = []
        self._first = call.operator.operands[0].name
        self._as_they_are = (v.dtype, *readable_halves()) if v.dtype == "float32" else (v.dtype,)
        self._ready: _Ready | None = None

    def operand(
        self, name: str, axes: int, unit_step: bool = False, channels_last: bool = False, halves: bool = False
    ) -> View:
        """Declare an input, viewed with `axes` axes: the last merges all the rest and, with `unit_step`, is contiguous.

        If its dtype or strides do not allow that, each call makes a copy in the given memory order. With `halves`, the
        kernel reads a half type as it is, and is compiled for it.
        """
        shape, strides, dtype = self.call.layouts[name]
        if any(operand.name == name and operand.rows for operand in self.call.operator.operands):
            # The row count changes from call to call. 2 stands in for it, since `merged` drops the stride of an
            # axis of size 1.
            shape = (2, *shape[1:])
        address = Variable(name)
        kept = dtype if halves and dtype in self._as_they_are else self.v.dtype
        view = View(address, shape, strides, dtype).merged(axes) if dtype == kept else None
        copied = view is None or (unit_step and view.steps[-1] != 1)
        if copied:
            view = View.dense(address, shape, kept, channels_last).merged(axes)
        assert view is not None
        self.inputs.append(Input(name, address, (kept, channels_last) if copied else None))
        return view

    def optional(self, name: str, axes: int, unit_step: bool = False, halves: bool = False) -> View | None:
        """`operand` for an input that may be absent, in which case it is None."""
        return self.operand(name, axes, unit_step, halves=halves) if name in self.call.layouts else None

    def late(self, name: str) -> Variable:
        """Declare a number, an array or None that each call passes by name."""
        return self.plan.argument(name)

    def temporary(self, shape: Shape, channels_last: bool = False) -> View:
        """Declare an uninitialised array that lasts for one call."""
        return self.plan.temporary(shape, self.v.dtype, channels_last)

    def output(
        self,
        name: str,
        shape: Shape,
        channels_last: bool = False,
        *,
        rows: Variable | None = None,
        halves: bool = False,
        rewritten: bool = False,
    ) -> View:
        """An array [N, C, *size] that each call returns, or [rows, *shape]. The view is [N, C, pixels], or [2, *shape].

        With `halves` it has the first operand's dtype. The kernel writes a half type itself unless that would round
        twice: where the output is `rewritten`, as it is to add a residual.
        """
        given = self.call.layouts[self._first].dtype
        rewritten = rewritten or "residual" in self.call.layouts
        direct = halves and given in self._as_they_are and (given == self.v.dtype or not rewritten)
        dtype = given if direct else self.v.dtype
        stored_shape = (shape[0], *shape[2:], shape[1]) if channels_last else shape
        address = self.plan.output(name, stored_shape if rows is None else (rows, *stored_shape), dtype).start
        assert isinstance(address, Variable)
        plain = direct and not channels_last and self.call.wrt is None
        self._outputs.append(_Output(name, address, rows, stored_shape, channels_last, dtype, plain))
        if halves and not direct and self.call.problem.dtype != dtype:
            self._converted.append((name, self.call.problem.dtype))
        seen = (*shape[:2], math.prod(shape[2:])) if rows is None else (2, *shape)
        return View.dense(address, seen, dtype, channels_last)

    def derived(self, name: str, tag: Hashable, shape: Shape, fill: Callable[["Program[P_co]", View], None]) -> View:
        """An array that `fill` computes from one operand: once if that is a constant, and otherwise in every call."""
        constants = self.call.constants
        if constants is None or name not in constants:
            view = self.temporary(shape)
            fill(self, view)
            return view

        def make() -> Array:
            values = buffers.empty(shape, self.v.dtype)
            once = Program(self.call._replace(team=team(self.call.frame.threads())), self.v)
            fill(once, once.fixed(values))
            once(constants)
            return values

        return self.fixed(constants.derived((tag, self.v.dtype, shape), make))

    def _prepare(self) -> _Ready:
        addresses = [each.address for each in self.inputs] + [each.address for each in self._outputs]
        executor = Executor(self.plan, addresses)
        place = executor.supplied
        direct_bytes = self.call.frame.direct_bytes
        outputs = []
        for name, address, rows, shape, channels_last, dtype, plain in self._outputs:
            few = direct_bytes // max(math.prod(shape) * ITEMSIZE[dtype], 1) + 1 if plain else 0
            stored = np.dtype("uint16" if dtype == "bfloat16" else dtype)
            rows_at = None if rows is None else executor.places[rows.name]
            outputs.append((name, place[address], rows_at, shape, channels_last, stored, few))
        inputs = [(name, place[address], copy) for name, address, copy in self.inputs]
        self._ready = _Ready(executor, executor.start(self.call.team), inputs, outputs)
        return self._ready

    def __call__(self, operands: Operands, **late: int | Array | None) -> dict[str, Any]:
        """The outputs by name. The framework makes a plain result itself, which is quicker than converting it."""
        executor, blank, inputs, declared = self._ready or self._prepare()
        block = blank[:]
        frame = self.call.frame
        address = frame.address
        places = executor.places
        copies = []
        outputs = {}
        for name, value in late.items():
            block[places[name]] = value if isinstance(value, int) else 0 if value is None else address_of(value)
        for name, place, copy in inputs:
            operand = operands[name]
            if copy is not None:
                copies.append(operand := frame.dense(operand, *copy))
            block[place] = address(operand)
        for name, place, rows, shape, channels_last, stored, few in declared:
            if rows is not None:
                shape = (block[rows], *shape)
            if (1 if rows is None else shape[0]) < few:
                out = outputs[name] = frame.new_empty(operands[self._first], shape)
                block[place] = address(out)
            else:
                block[place] = address_of(out := buffers.result(frame, shape, stored))
                outputs[name] = channels_to_front(out) if channels_last else out
        executor.finish(block, self.call.team, frame, outputs)
        for name, dtype in self._converted:
            outputs[name] = outputs[name].astype(dtype)
        return outputs

    def result(self) -> Run:
        """The run of a kernel whose one output, `out`, is its result."""
        return lambda operands: self(operands)["out"]


class Planned(Bound[P]):
    """A kernel whose whole call is one `Program`, so that the native library can hold it too.

    There, a problem's free sizes and the team's size are `base.sizes`, and `record` must take those as it takes ints.
    Its `late` arguments may be the definition's row counts and the addresses of its index operands, by their names.
    """

    @abstractmethod
    def record(self, call: Call[P]) -> Program[P]: ...

    def reshape(self, call: Call[P]) -> Run:
        return self.record(call).result()
