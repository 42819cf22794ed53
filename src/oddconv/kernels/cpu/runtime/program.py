"""The launches of one call, recorded when a kernel is reshaped and replayed with new pointers ever after."""

import array
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from oddconv.dispatch.binding import Call, Operands, Run
from oddconv.kernels.cpu.compiler.jit import c_function
from oddconv.kernels.cpu.compiler.native import Variant, call_c, int64s_at
from oddconv.kernels.cpu.compiler.tasks import COUNT, HEADER, JOB, SCRATCH, THREADS, ZERO
from oddconv.kernels.cpu.runtime import buffers, threads
from oddconv.kernels.cpu.runtime.launch import Fields, Launch, Task
from oddconv.kernels.cpu.runtime.views import Slot, View
from oddconv.ops.checks import Array, Shape
from oddconv.ops.memory import address_of, channels_to_front

# Places in the block: the temporaries' address, and the arguments and result of `_run_if_small`.
_WORKSPACE, _LAUNCHES, _LAUNCH_COUNT, _MOST_WORK, _DONE = range(HEADER, HEADER + 5)


def _run_if_small(block_address: int) -> None:
    """Run all launches on this thread, if none is worth a second. That spares a tiny call its Python."""
    block = int64s_at(block_address)
    launches, count = int64s_at(block[_LAUNCHES]), block[_LAUNCH_COUNT]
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
    copy_channels_last: bool | None  # None if it is read where it is


class _Output(NamedTuple):
    place: int
    stored_shape: Shape
    channels_last: bool


class Program:
    """All floats are of the variant's dtype. Threads may share a program, since each call has its own memory."""

    def __init__(self, call: Call, v: Variant) -> None:
        self.call, self.v = call, v
        self._dtype, self._address, self._team = np.dtype(v.dtype), call.frame.address, call.team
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

    def _place(self, value: int = 0) -> int:
        self._blank.append(value)
        return len(self._blank) - 1

    def operand(self, name: str, axes: int, unit_step: bool = False, channels_last: bool = False) -> View:
        """An operand with `axes` axes, the last standing for all the rest and, with `unit_step`, contiguous.

        If its dtype or strides do not allow that, each call makes a copy in the given memory order.
        """
        shape, strides, dtype = self.call.layouts[name]
        if any(operand.name == name and operand.rows for operand in self.call.operator.operands):
            shape = (2, *shape[1:])  # any number of rows, so that their step counts
        slot = Slot(self._place())
        view = View(slot, shape, strides, self.v.itemsize).merged(axes) if dtype == self.v.dtype else None
        copied = view is None or (unit_step and view.steps[-1] != 1)
        if copied:
            view = View.dense(slot, shape, self.v.itemsize, channels_last).merged(axes)
        assert view is not None
        self._inputs.append(_Input(name, slot.place, channels_last if copied else None))
        return view

    def optional(self, name: str, axes: int, unit_step: bool = False, channels_last: bool = False) -> View | None:
        return self.operand(name, axes, unit_step, channels_last) if name in self.call.layouts else None

    def late(self, name: str) -> Any:
        """A number or an array that each call gives by name, as a `Slot` that a job's field of either type takes."""
        if name not in self._late:
            self._late[name] = self._place()
        return Slot(self._late[name])

    def temporary(self, shape: Shape, channels_last: bool = False) -> View:
        start = Slot(_WORKSPACE, self._temporary_bytes)
        self._temporary_bytes += math.prod(shape) * self.v.itemsize + 63 & -64
        return View.dense(start, shape, self.v.itemsize, channels_last)

    def output(self, shape: Shape, channels_last: bool = False) -> View:
        """An array [N, C, *size] that each call returns. The view is [N, C, pixels]."""
        slot = Slot(self._place())
        stored = (shape[0], *shape[2:], shape[1]) if channels_last else shape
        self._outputs.append(_Output(slot.place, stored, channels_last))
        return View.dense(slot, (*shape[:2], math.prod(shape[2:])), self.v.itemsize, channels_last)

    def fixed(self, values: Array) -> View:
        """An array that the program keeps."""
        self._kept.append(values)
        return View.dense(Slot(ZERO, address_of(values)), values.shape, values.itemsize)

    def derived(self, name: str, tag: Hashable, shape: Shape, fill: Callable[["Program", View], None]) -> View:
        """An array that `fill` computes from one operand: once if that is a constant, and otherwise in every call."""
        constants = self.call.constants
        if constants is None or name not in constants:
            view = self.temporary(shape)
            fill(self, view)
            return view

        def make() -> Array:
            values, once = buffers.empty(shape, self._dtype), Program(self.call, self.v)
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

    def __call__(self, operands: Operands, **late: Any) -> list[Array]:
        block, address, copies, outputs = self._blank[:], self._address, [], []
        for name, place, channels_last in self._inputs:
            operand = operands[name]
            if channels_last is not None:
                copies.append(operand := self.call.frame.dense(operand, self.v.dtype, channels_last))
            block[place] = address(operand)
        for place, shape, channels_last in self._outputs:
            out = buffers.empty(shape, self._dtype)
            block[place] = address_of(out)
            outputs.append(channels_to_front(out) if channels_last else out)
        for name, value in late.items():
            block[self._late[name]] = value if type(value) is int else address_of(value)
        memory = buffers.borrow(self._temporary_bytes + self._scratch_bytes)
        block[_WORKSPACE], block[SCRATCH] = memory.start, memory.start + self._temporary_bytes
        self._sequence(block.buffer_info()[0])
        if not block[_DONE]:
            for launch, tasks_at, work_at in self._launches:
                block[JOB] = launch.job_address
                threads.share(launch.function, block, block[tasks_at], block[work_at], launch.scratch_bytes, self._team)
        buffers.give_back(memory)
        return outputs

    def result(self) -> Run:
        """The run of a kernel whose one output is its result."""
        dtype = self.call.problem.dtype
        if dtype == self.v.dtype:
            return lambda operands: self(operands)[0]
        return lambda operands: self(operands)[0].astype(dtype)
