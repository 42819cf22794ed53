"""Carrying out a plan in this process: a loop that gives the planner the memory and the threads that it asks for."""

import array
import functools
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from oddconv.base.checks import Array
from oddconv.base.memory import address_of
from oddconv.base.sizes import Variable
from oddconv.dispatch.frame import ARRAYS, Frame
from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.jit import c_function
from oddconv.kernels.cpu.compiler.tasks import COUNT, LINE, SCRATCH_STEP, THREADS, compiled
from oddconv.kernels.cpu.runtime import buffers, planner, threads
from oddconv.kernels.cpu.runtime.assembly import Assembly, Word
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.planner import AMOUNT, ANSWER, DONE, END, FREE, SUBJECT

Block: TypeAlias = "array.array[int]"


@functools.cache
def _advance() -> Callable[[int], None]:
    return c_function(planner.advance, "planner.advance").call


def _resolved(words: Sequence[Word]) -> Block:
    return array.array("q", [word if isinstance(word, int) else address_of(word) for word in words])


class Executor:
    """A finished plan, ready to be called. Threads may share it: each call has its own block and memory.

    A task is compiled when a call first reaches it.
    """

    def __init__(self, plan: Plan, supplied: Collection[Variable] = ()) -> None:
        assembly = self._assembly = Assembly(plan.steps, supplied)
        self.places = {name: assembly.place(variable) for name, variable in plan.arguments.items()}
        self.supplied = {variable: assembly.place(variable) for variable in supplied}
        self._room = assembly.room
        self._advance = _advance()
        self._code = _resolved(assembly.code)
        self._jobs = [_resolved(job.words) for job in assembly.jobs]
        self._launches = _resolved([word for job in self._jobs for word in (0, job.buffer_info()[0])])
        self._blank = _resolved(assembly.block)
        self._blank[planner.CODE] = self._code.buffer_info()[0]
        self._blank[planner.LAUNCHES] = self._launches.buffer_info()[0]

    def __call__(self, team: Team, frame: Frame = ARRAYS, /, **arguments: int | Array | None) -> dict[str, Array]:
        """The outputs by name. An array is passed as its address, and None as 0."""
        block = self.start(team)
        places = self.places
        for name, value in arguments.items():
            block[places[name]] = value if isinstance(value, int) else 0 if value is None else address_of(value)
        outputs: dict[str, Array] = {}
        self.finish(block, team, frame, outputs)
        return outputs

    def start(self, team: Team) -> Block:
        """A call's block, without its arguments."""
        block = self._blank[:]
        block[planner.TEAM] = team.size
        block[planner.THREAD_WORK] = threads.THREAD_WORK
        return block

    def finish(self, block: Block, team: Team, frame: Frame, outputs: dict[str, Array]) -> None:
        """Run a call to its end, and add its outputs to `outputs`."""
        room = buffers.borrow(self._room)
        block[FREE] = room.start
        block[END] = room.start + room.size
        address = block.buffer_info()[0]
        threads.offer(block, team)
        self._advance(address)
        held: list[buffers.Block | buffers.Lease] = []
        while block[ANSWER] != DONE:
            self._serve(block, team, frame, outputs, held)
            self._widen(block[FREE] - room.start + sum([each.size + 64 for each in held]), block)
            self._advance(address)
        buffers.give_back(room)

    def _widen(self, temporaries: int, block: Block) -> None:
        """Give later calls room for what this one has asked for, so that their planner need not ask."""
        needed = temporaries + block[THREADS] * (block[SCRATCH_STEP] + 8 * LINE)
        if self._room < needed <= buffers.LARGEST_SPARE:
            self._room = needed

    def _serve(
        self,
        block: Block,
        team: Team,
        frame: Frame,
        outputs: dict[str, Array],
        held: list[buffers.Block | buffers.Lease],
    ) -> None:
        answer = block[ANSWER]
        subject = block[SUBJECT]
        if answer == planner.LAUNCH:
            function = compiled(self._assembly.jobs[subject].entry)
            self._launches[2 * subject] = function.address
            threads.share(function, block, block[COUNT], block[AMOUNT], block[SCRATCH_STEP], team)
            threads.offer(block, team)
        elif answer == planner.ALLOCATE:
            held.append(buffers.take(block[AMOUNT]))
            block[subject] = held[-1].start
        elif answer == planner.OUTPUT:
            name, dtype, place, shape = self._assembly.results[subject]
            outputs[name] = buffers.result(frame, tuple([block[each] for each in shape]), dtype)
            block[place] = address_of(outputs[name])
        else:
            message, values = self._assembly.failures[subject]
            raise ValueError(message.format(*(block[place] for place in values)))
