"""Timing each launch of a call, in compiled code.

A Python callback would run with cold caches, and add about a point to a network's serial share.
"""

import ctypes
import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numba
import numpy as np

from oddconv.dispatch import registry
from oddconv.kernels.cpu.compiler.jit import CFunction
from oddconv.kernels.cpu.compiler.native import call_c, int64s_at
from oddconv.kernels.cpu.compiler.tasks import COUNT, Entry, compiled
from oddconv.kernels.cpu.runtime import executor

_MOST = 4096  # launches in a call
_COLUMNS = 5  # tasks, and then the seconds and nanoseconds of the start and of the end
_log = np.zeros((1 + _MOST, _COLUMNS), np.int64)  # it opens with the number of launches


class Launch(NamedTuple):
    tasks: int
    seconds: float


@functools.cache
def _timed(entry: Entry) -> CFunction:
    """A task's function, behind one that writes a row of the log."""
    function = compiled(entry).address
    log = _log.ctypes.data
    read_clock = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value
    clock = time.CLOCK_MONOTONIC

    def timed(block: int, thread: int) -> None:
        count = int64s_at(log)
        count[0] = min(count[0] + 1, _MOST)
        row = log + 8 * _COLUMNS * count[0]
        int64s_at(row)[0] = int64s_at(block)[COUNT]
        call_c(read_clock, clock, row + 8)
        call_c(function, block, thread)
        call_c(read_clock, clock, row + 24)

    made = numba.cfunc("void(int64, int64)")(timed)
    return CFunction(made.address, lambda block, thread: made.ctypes(block, thread))


@contextmanager
def logged() -> Iterator[None]:
    """Log the launches of the calls in a `with` block, which must keep to one thread."""
    with mock.patch.object(executor, "compiled", _timed):
        registry.forget()  # since a kernel that has run knows its tasks' addresses
        taken()
        yield
    registry.forget()


def taken() -> list[Launch]:
    """The launches since the last time that this was called."""
    rows = _log[1 : 1 + _log[0, 0]].tolist()
    _log[0, 0] = 0
    return [Launch(tasks, end - start + (end_ns - start_ns) / 1e9) for tasks, start, start_ns, end, end_ns in rows]
