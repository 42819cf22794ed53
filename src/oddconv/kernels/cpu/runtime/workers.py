"""Our own worker threads, for callers that have no OpenMP team to lend.

The caller posts a function with a number of seats and starts on it at once. A worker that arrives in time
takes a seat; the caller waits only for those that did, so a slow wake-up never delays a small job. Between
jobs a worker watches the board for a moment without the GIL, yielding its core, and then sleeps on a lock.

A caller claims the board inside the compiled code, so that Ctrl-C can never come between a claim and its release.
"""

import atexit
import ctypes
import functools
import os
import sys
import threading
from contextlib import suppress

from oddconv.kernels.cpu.compiler.jit import CFunction, c_function
from oddconv.kernels.cpu.compiler.native import call_c, exchange, fetch_add, int64s_at, peek
from oddconv.kernels.cpu.compiler.translate import inline

_SEATS, _DONE, _FUNCTION, _BLOCK, _YIELD, _BUSY, _AWAKE = range(7)
_WATCH = 400  # looks at the board before sleeping: a few hundred microseconds


def _serve(address: int) -> None:
    board = int64s_at(address)
    idle = 0
    fetch_add(board + _AWAKE, 1)
    while idle < _WATCH:
        seats = peek(board + _SEATS)
        if seats > 0 and exchange(board + _SEATS, seats, seats - 1):
            call_c(board[_FUNCTION], board[_BLOCK], seats)
            fetch_add(board + _DONE, 1)
            idle = 0
        else:
            call_c(board[_YIELD], 0, 0)
            idle += 1
    fetch_add(board + _AWAKE, -1)


def _lead(address: int, function: int, block: int, seats: int) -> None:
    """Post a function for the workers, run it here too, and wait for those that joined.

    While another caller has the board, this one works alone.
    """
    board = int64s_at(address)
    if not exchange(board + _BUSY, 0, 1):
        call_c(function, block, 0)
        return
    board[_FUNCTION] = function
    board[_BLOCK] = block
    board[_DONE] = 0
    fetch_add(board + _SEATS, seats)
    call_c(function, block, 0)
    free = peek(board + _SEATS)
    while not exchange(board + _SEATS, free, 0):
        free = peek(board + _SEATS)
    while peek(board + _DONE) < seats - free:
        call_c(board[_YIELD], 0, 0)
    fetch_add(board + _BUSY, -1)


lead = inline(_lead)


@inline
def awake(address: int) -> int:
    """The workers that are watching a board or working. Only `run` can wake the others."""
    count: int = peek(int64s_at(address) + _AWAKE)
    return count


@functools.cache
def _natives() -> tuple[CFunction, CFunction]:
    return c_function(_serve, "workers.serve"), c_function(_lead, "workers.lead")


class _Crew:
    def __init__(self) -> None:
        self._board = (ctypes.c_int64 * 8)()
        self.address = ctypes.addressof(self._board)
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._board[_YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self._workers: list[tuple[threading.Thread, threading.Lock]] = []
        self._processors: set[int] | None = None
        self._closed = False

    def run(self, function: CFunction, block: int, threads: int) -> None:
        """Run a function on this thread and up to `threads - 1` workers.

        Workers use the caller's processors. Callers that hire at the same time may end up with a few spare.
        """
        serve, leader = _natives()
        while len(self._workers) < threads - 1 and not self._closed:
            self._hire(serve)
        self._follow_caller()
        for _, alarm in self._workers[: threads - 1]:
            _ring(alarm)
        leader.call(self.address, function.address, block, threads - 1)

    def _hire(self, serve: CFunction) -> None:
        """Start one more worker thread.

        The worker sleeps until its alarm rings, so one that Ctrl-C keeps off the list never runs.
        """
        alarm = threading.Lock()
        alarm.acquire()

        def work() -> None:
            while alarm.acquire() and not self._closed:
                serve.call(self.address)

        thread = threading.Thread(target=work, name=f"oddconv-{len(self._workers) + 1}", daemon=True)
        thread.start()
        self._workers.append((thread, alarm))
        self._processors = None

    def _follow_caller(self) -> None:
        if self._closed or not hasattr(os, "sched_getaffinity"):
            return
        if (processors := os.sched_getaffinity(0)) != self._processors:
            for thread, _ in self._workers:
                os.sched_setaffinity(thread.native_id or 0, processors)
            self._processors = processors

    def close(self) -> None:
        """Get the workers out of the compiled code before the interpreter frees it."""
        self._closed = True
        for thread, alarm in self._workers:
            _ring(alarm)
            thread.join()


def _ring(alarm: threading.Lock) -> None:
    if alarm.locked():
        with suppress(RuntimeError):  # another caller was faster
            alarm.release()


_crew = _Crew()


def run(function: CFunction, block: int, threads: int) -> None:
    _crew.run(function, block, threads)


def board() -> int:
    """The address to give `awake` and `lead`."""
    return _crew.address


def _after_fork() -> None:
    global _crew
    _crew = _Crew()


atexit.register(lambda: _crew.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
