"""Our own worker threads, for callers that have no OpenMP team to lend.

The caller posts a function with a number of seats and starts on it at once. A worker that arrives in time
takes a seat; the caller waits only for those that did, so a slow wake-up never delays a small job. Between
jobs a worker watches the board for a moment without the GIL, yielding its core, and then sleeps on a lock.
"""

import atexit
import ctypes
import functools
import os
import sys
import threading
from typing import Any

from numba.core import types

from oddconv.kernels.cpu.jit import CFunction, c_function
from oddconv.kernels.cpu.native import call_c, fetch_add, int64s_at, intrinsic

_SEATS, _DONE, _FUNCTION, _BLOCK, _YIELD = range(5)
_WATCH = 400  # looks at the board before sleeping: a few hundred microseconds


@intrinsic
def _peek(pointer: Any) -> Any:
    return types.int64, lambda builder, pointer: builder.load_atomic(pointer, "seq_cst", 8)


@intrinsic
def _replace(pointer: Any, old: Any, new: Any) -> Any:
    """Store `new` if the value is still `old`, and tell whether it was."""

    def emit(builder: Any, pointer: Any, old: Any, new: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(pointer, old, new, "seq_cst"), 1)

    return types.boolean, emit


def _serve(address: int) -> None:
    board, idle = int64s_at(address), 0
    while idle < _WATCH:
        seats = _peek(board + _SEATS)
        if seats > 0 and _replace(board + _SEATS, seats, seats - 1):
            call_c(board[_FUNCTION], board[_BLOCK], seats)
            fetch_add(board + _DONE, 1)
            idle = 0
        else:
            call_c(board[_YIELD], 0, 0)
            idle += 1


def _lead(address: int, function: int, block: int, seats: int) -> None:
    board = int64s_at(address)
    board[_FUNCTION], board[_BLOCK], board[_DONE] = function, block, 0
    fetch_add(board + _SEATS, seats)
    call_c(function, block, 0)
    free = _peek(board + _SEATS)
    while not _replace(board + _SEATS, free, 0):
        free = _peek(board + _SEATS)
    while _peek(board + _DONE) < seats - free:
        call_c(board[_YIELD], 0, 0)


@functools.cache
def _natives() -> tuple[CFunction, CFunction]:
    return c_function(_serve, "pool.serve"), c_function(_lead, "pool.lead")


class _Pool:
    def __init__(self) -> None:
        self._board = (ctypes.c_int64 * 8)()
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._board[_YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self._workers: list[tuple[threading.Thread, threading.Lock]] = []
        self._busy = threading.Lock()
        self._processors: set[int] | None = None
        self._closed = False

    def run(self, function: CFunction, block: int, threads: int) -> None:
        """Workers use the caller's processors. While another caller has the pool, this one works alone."""
        if self._closed or not self._busy.acquire(blocking=False):
            function.call(block, 0)
            return
        try:
            serve, lead = _natives()
            while len(self._workers) < threads - 1:
                self._hire(serve)
            self._follow_caller()
            for _, alarm in self._workers[: threads - 1]:
                if alarm.locked():
                    alarm.release()
            lead.call(ctypes.addressof(self._board), function.address, block, threads - 1)
        finally:
            self._busy.release()

    def _hire(self, serve: CFunction) -> None:
        alarm = threading.Lock()

        def work() -> None:
            while alarm.acquire() and not self._closed:
                serve.call(ctypes.addressof(self._board))

        thread = threading.Thread(target=work, name=f"oddconv-{len(self._workers) + 1}", daemon=True)
        thread.start()
        self._workers.append((thread, alarm))
        self._processors = None

    def _follow_caller(self) -> None:
        if hasattr(os, "sched_getaffinity") and (processors := os.sched_getaffinity(0)) != self._processors:
            for thread, _ in self._workers:
                os.sched_setaffinity(thread.native_id or 0, processors)
            self._processors = processors

    def close(self) -> None:
        """Get the workers out of the compiled code before the interpreter frees it."""
        with self._busy:
            self._closed = True
            for thread, alarm in self._workers:
                if alarm.locked():
                    alarm.release()
                thread.join()


_pool = _Pool()
forked = False


def run(function: CFunction, block: int, threads: int) -> None:
    _pool.run(function, block, threads)


def _after_fork() -> None:
    global _pool, forked
    _pool, forked = _Pool(), True


atexit.register(lambda: _pool.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
