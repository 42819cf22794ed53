"""A plan as the planner's instructions and the jobs' words, which `planner` and `compiler.tasks` describe."""

import operator
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from oddconv.base.checks import Array, Shape
from oddconv.base.sizes import LARGEST, OPERATIONS, Formula, Size, Variable, split_constant
from oddconv.kernels.cpu.compiler.native import Variant
from oddconv.kernels.cpu.compiler.tasks import ZERO, Entry, element
from oddconv.kernels.cpu.runtime import plan, planner
from oddconv.kernels.cpu.runtime.plan import Fields, Step
from oddconv.kernels.cpu.runtime.views import View, itemsize

Word: TypeAlias = int | Array  # an array stands for its address, which each executor fills in

_OPERATIONS = {name: number for number, name in enumerate(OPERATIONS)}


class Job(NamedTuple):
    entry: Entry
    words: list[Word]


class Result(NamedTuple):
    """An output, with the places of its address and of its shape."""

    name: str
    dtype: str
    place: int
    shape: Shape


class Failure(NamedTuple):
    """A message, with the places of the values for its {}."""

    message: str
    values: Shape


class Assembly:
    """A plan's steps, assembled. The caller sets the addresses of the `supplied` outputs before it starts.

    Attributes:
        block: The words with which a call starts.
        code: The instructions.
        jobs, results, failures: What the planner's answers refer to by number.
        room: The bytes of the scratch, and of the temporaries that every call has, whose sizes are fixed.
    """

    def __init__(self, steps: Sequence[Step], supplied: Collection[Variable] = ()) -> None:
        self.block: list[Word] = [0] * planner.PLACES
        self.code: list[int] = []
        self.jobs: list[Job] = []
        self.results: list[Result] = []
        self.failures = [Failure("the sizes are too large to count in 64 bits", ())]
        self._supplied = set(supplied)
        self._temporary_bytes = 0
        self._scratch_bytes = 0
        self._places: dict[int, int] = {0: ZERO, plan.TEAM: planner.TEAM}  # of numbers, variables and constants
        self._computed: dict[Formula, int] = {}
        self._add_steps(steps)
        self._emit(planner.DONE, 0)
        self.room = self._temporary_bytes + self._scratch_bytes

    def place(self, size: int) -> int:
        """Where a number is in the block. For a formula, this adds the instructions that compute it."""
        if isinstance(size, Formula):
            if size not in self._computed:
                target = self._new(0)
                self._emit(_OPERATIONS[size.operation], target, size.left, size.right)
                self._computed[size] = target
            return self._computed[size]
        if size not in self._places:
            if isinstance(size, Size):
                self._places[size] = self._new(size.values if isinstance(size, plan.Constant) else 0)
            else:
                self._places[size] = self._new(max(min(operator.index(size), LARGEST), -LARGEST))
        return self._places[size]

    def _new(self, word: Word) -> int:
        self.block.append(word)
        return len(self.block) - 1

    def _emit(self, kind: int, target: int, a: int = 0, b: int = 0, c: int = 0) -> None:
        operands = self.place(a), self.place(b), self.place(c)
        self.code += kind, target, *operands

    def _add_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case plan.Launch():
                    self._add_launch(step)
                case plan.Allocate(address, size):
                    self._temporary_bytes += 0 if isinstance(size, Size) else (size + 64) & -64
                    self._emit(planner.ALLOCATE, self.place(address), size)
                case plan.Output(address, name, shape, dtype) if address not in self._supplied:
                    self.results.append(Result(name, dtype, self.place(address), tuple(map(self.place, shape))))
                    self._emit(planner.OUTPUT, len(self.results) - 1)
                case plan.Read(value, address, dtype):
                    self._emit({"int32": planner.READ_32, "int64": planner.READ_64}[dtype], self.place(value), address)
                case plan.Write(address, value):
                    self._emit(planner.WRITE, 0, address, value)
                case plan.Let(variable, value):
                    self._emit(planner.ADD, self.place(variable), value)
                    self._computed = {}
                case plan.Require(condition, message, values):
                    self.failures.append(Failure(message, tuple(map(self.place, values))))
                    self._emit(planner.FAIL, len(self.failures) - 1, condition)
                case plan.When():
                    self._add_branch(step)
                case plan.Repeat():
                    self._add_loop(step)

    def _add_branch(self, branch: plan.When) -> None:
        """Afterwards only the formulas that were computed before the branch, and are still right, can be reused."""
        self._emit(planner.SKIP, 0, branch.condition)
        target = len(self.code) - planner.INSTRUCTION + 1
        before = dict(self._computed)
        certain = self._temporary_bytes
        self._add_steps(branch.steps)
        self._temporary_bytes = certain
        self._computed = {formula: at for formula, at in before.items() if self._computed.get(formula) == at}
        self.code[target] = len(self.code)

    def _add_loop(self, loop: plan.Repeat) -> None:
        self._add_steps([plan.Let(loop.counter, 0)])
        start = len(self.code)
        self._emit(planner.SKIP, 0, loop.counter < loop.times)
        target = len(self.code) - planner.INSTRUCTION + 1
        self._add_steps([*loop.steps, plan.Let(loop.counter, loop.counter + 1)])
        self._emit(planner.SKIP, start, 0)
        self.code[target] = len(self.code)

    def _add_launch(self, launch: plan.Launch) -> None:
        words: list[Word] = []
        halves: list[tuple[int, str]] = []
        self._encode(launch.job, words, halves)
        scratch = launch.scratch
        size = 0 if scratch is None else self._lay_out(launch.v, scratch, words, 0)
        self._scratch_bytes = max(self._scratch_bytes, 0 if isinstance(size, Size) else size)
        entry = Entry(launch.task, launch.v, type(launch.job), type(scratch) if scratch else None, tuple(halves))
        self.jobs.append(Job(entry, words))
        self._emit(planner.LAUNCH, len(self.jobs) - 1, launch.tasks, launch.work, size)

    def _pair(self, size: int) -> tuple[int, int]:
        unknown, constant = split_constant(size)
        return self.place(unknown), constant

    def _encode(self, fields: Fields, words: list[Word], halves: list[tuple[int, str]]) -> None:
        for field in fields:
            if type(field) is int or isinstance(field, np.ndarray):
                words += ZERO, field
            elif isinstance(field, tuple):
                self._encode(field, words, halves)
            elif isinstance(field, View):
                if field.itemsize == 2:
                    halves.append((len(words) // 2, field.dtype))
                words += self._pair(field.start)
            elif isinstance(field, Size):
                words += self._pair(field)
            elif isinstance(field, float):
                words += ZERO, *struct.unpack("q", struct.pack("d", field))
            else:
                words += ZERO, 0 if field is None else int(field)  # type: ignore[call-overload]

    def _lay_out(self, v: Variant, fields: Fields, words: list[Word], size: int) -> int:
        """Place the parts of a thread's scratch memory from `size` bytes on, and return where they end."""
        for field, hint in zip(fields, type(fields).__annotations__.values(), strict=True):
            if isinstance(field, tuple):
                size = self._lay_out(v, field, words, size)
                continue
            count: int = field  # type: ignore[assignment]
            dtype = element(v, hint)
            words += self._pair(size if dtype else count)
            if dtype:
                size += count * itemsize(dtype) + 63 & -64
        return size
