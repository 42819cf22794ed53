"""The launches of one call, recorded when a kernel is reshaped and replayed with new pointers ever after."""

import array
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple

import numpy as np

from oddconv.base.checks import ITEMSIZE, Array, Shape
from oddconv.base.memory import address_of, channels_to_front
from oddconv.dispatch.binding import Call, Operands, Run
from oddconv.kernels.cpu.compiler.halves import readable_halves
from oddconv.kernels.cpu.compiler.jit import c_function
from oddconv.kernels.cpu.compiler.native import Variant, call_c, int64s_at
from oddconv.kernels.cpu.compiler.tasks import COUNT, HEADER, JOB, SCRATCH, THREADS, ZERO
from oddconv.kernels.cpu.runtime import buffers, threads
from oddconv.kernels.cpu.runtime.launch import Fields, Launch, Task
from oddconv.kernels.cpu.runtime.views import Slot, View
from oddconv.ops.operator import P_co

# Places in the block: the temporaries' address, and the arguments and result of `_run_if_small`.
_WORKSPACE, _LAUNCHES, _LAUNCH_COUNT, _MOST_WORK, _DONE = range(HEADER, HEADER + 5)


def _run_if_small(block_address: int) -> None:
    """Run all launches on this thread, if none is worth a second. That spares a tiny call its Python."""
    block = int64s_at(block_address)
    launches = int64s_at(block[_LAUNCHES])
    count = block[_LAUNCH_COUNT]
    for i in range(0, 4 * count, 4):
        if block[launches[i + 3]] >= block[_MOST_WORK]:
            return
    for i in range(0, 4 * count, 4):
        block[JOB], block[COUNT] = launches[i + 1], block[launches[i + 2]]
        call_c(launches[i], block_address, 0)
    block[_DONE] = 1


@functools.cache
def _sequencer() -> Callable[..., None]:
    return c_function(_run_if_small, "program.run_if_small").call


class _Input(NamedTuple):
    name: str
    place: int
    copy: tuple[str, bool] | None  # its dtype and whether it is channels-last; None if it is read where it is


class _Output(NamedTuple):
    name: str
    place: int
    rows: int | None  # the place of a row count, which comes before the shape
    stored_shape: Shape
    channels_last: bool
    stored: np.dtype  # uint16 stands for bfloat16
    few: int  # the row count, or 1, from which it is too large to leave to the framework's allocator


class Program(Generic[P_co]):
    """A kernel's launches for one layout of its operands: recorded once, then called like a function.

    `operand`, `output`, `temporary` and `late` declare the arrays and numbers, and return stand-ins to put in a job.
    `launch` records a task. Calling the program fills in the pointers, allocates the outputs and runs the launches.

    Floats are of the variant's dtype by default. Threads may share a program: each call has its own memory.
    """

    def __init__(self, call: Call[P_co], v: Variant) -> None:
        self.call = call
        self.v = v
        self._address = call.frame.address
        self._team = call.team
        self._first = call.operator.operands[0].name
        self._as_they_are = (v.dtype, *readable_halves()) if v.dtype == "float32" else (v.dtype,)
        self._blank = array.array("q", bytes(8 * (_DONE + 1)))
        self._blank[THREADS], self._blank[_MOST_WORK] = 1, 0 if call.team.affinity else 2 * threads.THREAD_WORK
        self._inputs: list[_Input] = []
        self._outputs: list[_Output] = []
        self._late: dict[str, int] = {}
        self._launches: list[tuple[Launch, int, int]] = []
        self._listed = array.array("q")  # for each launch: its function, its job, and the places of its tasks and work
        self._sequence = _sequencer()
        self._temporary_bytes = self._scratch_bytes = 0
        self._kept: list[Array] = []
        self._converted: list[tuple[str, str]] = []

    def _place(self, value: int = 0) -> int:
        self._blank.append(value)
        return len(self._blank) - 1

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
        slot = Slot(self._place())
        kept = dtype if halves and dtype in self._as_they_are else self.v.dtype
        view = View(slot, shape, strides, dtype).merged(axes) if dtype == kept else None
        copied = view is None or (unit_step and view.steps[-1] != 1)
        if copied:
            view = View.dense(slot, shape, kept, channels_last).merged(axes)
        assert view is not None
        self._inputs.append(_Input(name, slot.place, (kept, channels_last) if copied else None))
        return view

    def optional(self, name: str, axes: int, unit_step: bool = False, halves: bool = False) -> View | None:
        """`operand` for an input that may be absent, in which case it is None."""
        return self.operand(name, axes, unit_step, halves=halves) if name in self.call.layouts else None

    def late(self, name: str) -> Any:
        """Declare a number, an array or None that each call passes by name. Any field of a job takes the `Slot`."""
        if name not in self._late:
            self._late[name] = self._place()
        return Slot(self._late[name])

    def temporary(self, shape: Shape, channels_last: bool = False) -> View:
        """Declare an uninitialised array that lasts for one call."""
        start = Slot(_WORKSPACE, self._temporary_bytes)
        self._temporary_bytes += math.prod(shape) * self.v.itemsize + 63 & -64
        return View.dense(start, shape, self.v.dtype, channels_last)

    def output(
        self,
        name: str,
        shape: Shape,
        channels_last: bool = False,
        *,
        rows: Slot | None = None,
        halves: bool = False,
        rewritten: bool = False,
    ) -> View:
        """An array [N, C, *size] that each call returns, or [rows, *shape]. The view is [N, C, pixels], or [2, *shape].

        With `halves` it has the first operand's dtype. The kernel writes a half type itself unless that would round
        twice: where the output is `rewritten`, as it is to add a residual.
        """
        slot = Slot(self._place())
        given = self.call.layouts[self._first].dtype
        rewritten = rewritten or "residual" in self.call.layouts
        direct = halves and given in self._as_they_are and (given == self.v.dtype or not rewritten)
        dtype = given if direct else self.v.dtype
        wanted = self.call.problem.dtype
        small = direct and not channels_last and self.call.wrt is None
        output = _Output(
            name=name,
            place=slot.place,
            rows=None if rows is None else rows.place,
            stored_shape=(shape[0], *shape[2:], shape[1]) if channels_last else shape,
            channels_last=channels_last,
            stored=np.dtype("uint16" if dtype == "bfloat16" else dtype),
            few=self.call.frame.direct_bytes // max(math.prod(shape) * ITEMSIZE[dtype], 1) + 1 if small else 0,
        )
        self._outputs.append(output)
        if halves and not direct and wanted != dtype:
            self._converted.append((name, wanted))
        seen = (*shape[:2], math.prod(shape[2:])) if rows is None else (2, *shape)
        return View.dense(slot, seen, dtype, channels_last)

    def fixed(self, values: Array) -> View:
        """An array that the program keeps."""
        self._kept.append(values)
        return View.dense(Slot(ZERO, address_of(values)), values.shape, values.dtype.name)

    def derived(self, name: str, tag: Hashable, shape: Shape, fill: Callable[["Program[P_co]", View], None]) -> View:
        """An array that `fill` computes from one operand: once if that is a constant, and otherwise in every call."""
        constants = self.call.constants
        if constants is None or name not in constants:
            view = self.temporary(shape)
            fill(self, view)
            return view

        def make() -> Array:
            values = buffers.empty(shape, self.v.dtype)
            once = Program(self.call, self.v)
            fill(once, once.fixed(values))
            once(constants)
            return values

        return self.fixed(constants.derived((tag, self.v.dtype, shape), make))

    def launch(
        self, task: Task, v: Variant, job: Fields, *, tasks: int | Slot, work: int | Slot, scratch: Fields | None = None
    ) -> None:
        """Run `task` for every index below `tasks`. `work` is the cost of them all in multiply-adds."""
        launch = Launch(task, v, job, scratch)
        tasks_at, work_at = (n.place if isinstance(n, Slot) else self._place(min(n, 2**62)) for n in (tasks, work))
        self._launches.append((launch, tasks_at, work_at))
        self._listed.extend([launch.function.address, launch.job_address, tasks_at, work_at])
        self._blank[_LAUNCHES], self._blank[_LAUNCH_COUNT] = self._listed.buffer_info()[0], len(self._launches)
        self._scratch_bytes = max(self._scratch_bytes, launch.scratch_bytes)

    def __call__(self, operands: Operands, **late: Any) -> dict[str, Any]:
        """The outputs by name. The framework makes a plain result itself, which is quicker than converting it."""
        block = self._blank[:]
        address = self._address
        places = self._late
        copies = []
        outputs = {}
        for name, value in late.items():
            block[places[name]] = value if type(value) is int else 0 if value is None else address_of(value)
        for name, place, copy in self._inputs:
            operand = operands[name]
            if copy is not None:
                copies.append(operand := self.call.frame.dense(operand, *copy))
            block[place] = address(operand)
        for name, place, rows, shape, channels_last, stored, few in self._outputs:
            if rows is not None:
                shape = (block[rows], *shape)
            if (1 if rows is None else shape[0]) < few:
                out = outputs[name] = self.call.frame.new_empty(operands[self._first], shape)
                block[place] = address(out)
            else:
                block[place] = address_of(out := buffers.result(self.call.frame, shape, stored))
                outputs[name] = channels_to_front(out) if channels_last else out
        memory = buffers.borrow(self._temporary_bytes + self._scratch_bytes)
        block[_WORKSPACE], block[SCRATCH] = memory.start, memory.start + self._temporary_bytes
        self._sequence(block.buffer_info()[0])
        if not block[_DONE]:
            for launch, tasks_at, work_at in self._launches:
                block[JOB] = launch.job_address
                threads.share(launch.function, block, block[tasks_at], block[work_at], launch.scratch_bytes, self._team)
        buffers.give_back(memory)
        for name, dtype in self._converted:
            outputs[name] = outputs[name].astype(dtype)
        return outputs

    def result(self) -> Run:
        """The run of a kernel whose one output, `out`, is its result."""
        return lambda operands: self(operands)["out"]
