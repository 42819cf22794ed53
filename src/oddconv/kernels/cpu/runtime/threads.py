"""Sharing a launch's tasks among threads: PyTorch's own where it lends them, and otherwise ours.

Tasks write disjoint memory, and no sum depends on who ran what, so results do not depend on the thread count.
"""

import array
import os

from oddconv import kernels
from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.jit import CFunction
from oddconv.kernels.cpu.compiler.tasks import CLAIMED, COUNT, FIRST, LINE, NUMBER, SCRATCH, SCRATCH_STEP, THREADS
from oddconv.kernels.cpu.runtime import buffers, openmp, planner, workers

THREAD_WORK = 1 << 19  # multiply-adds that pay for one more thread
_WAVE_WORK = 1 << 34  # multiply-adds for each thread between two chances for Python to see Ctrl-C
PATIENCE = _WAVE_WORK  # that the planner may launch by itself
# OpenMP's default size, which PyTorch sets and uses. For a smaller team GNU's runtime would end the spare workers,
# and PyTorch's next operator would have to start new ones.
_WHOLE_TEAM = 0


def _lent(team: Team) -> openmp.Runtime | None:
    return openmp.of_pytorch() if team.lent and not kernels.forked else None


def offer(block: "array.array[int]", team: Team) -> None:
    """Let the planner launch by itself, with no Python between its launches. Threads that are pinned need `share`."""
    if team.affinity is None:
        block[planner.PATIENCE] = PATIENCE
        if team.size > 1 and (runtime := _lent(team)):
            block[planner.PARALLEL] = runtime.parallel_address
            block[planner.THREAD_NUMBER] = runtime.thread_number


def share(function: CFunction, block: "array.array[int]", tasks: int, work: int, scratch: int, team: Team) -> None:
    """Run the launch in `block`, whose tasks cost `work` multiply-adds and need `scratch` bytes a thread.

    If that wakes our own workers, the planner may give them the call's later launches.
    """
    threads = block[THREADS]
    if threads > 1:
        block[planner.BOARD] = workers.board()
    memory = buffers.borrow(scratch * threads)
    counts = array.array("q", bytes(8 * LINE * (threads + 1)))
    wave = max(tasks * _WAVE_WORK // max(work, 1), 4) * threads
    for first in range(0, tasks, wave):
        words = block + counts
        address = words.buffer_info()[0]
        words[FIRST], words[COUNT] = first, min(wave, tasks - first)
        words[SCRATCH], words[SCRATCH_STEP], words[CLAIMED] = memory.start, scratch, address + 8 * (len(block) + LINE)
        _run(function, words, address, team, threads)
    buffers.give_back(memory)


def _run(function: CFunction, block: "array.array[int]", address: int, team: Team, threads: int) -> None:
    if team.affinity is not None:
        before = os.sched_getaffinity(0)
        try:
            os.sched_setaffinity(0, team.affinity)
            workers.run(function, address, threads)
        finally:
            os.sched_setaffinity(0, before)
    elif threads == 1:
        function.call(address, 0)
    elif runtime := _lent(team):
        block[NUMBER] = runtime.thread_number
        runtime.parallel(function.address, address, _WHOLE_TEAM, 0)
    else:
        workers.run(function, address, threads)
