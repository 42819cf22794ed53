"""The one way to use threads: `launch` runs a kernel's tasks, on PyTorch's threads or on our own.

Tasks write disjoint memory, and no sum depends on who ran what, so results do not depend on the thread count.
"""

import array
import ctypes
import functools
import os
import struct
import sys
import threading
from typing import Any

import numpy as np

from oddconv.dispatch.options import current, thread_count
from oddconv.kernels.buffers import address_of
from oddconv.kernels.cpu import pool
from oddconv.kernels.cpu.jit import (
    CLAIMED,
    COUNT,
    FIRST,
    HEADER,
    LINE,
    NUMBER,
    SCRATCH,
    SCRATCH_STEP,
    THREADS,
    CFunction,
    compiled,
)
from oddconv.kernels.cpu.native import Variant

_THREAD_WORK = 1 << 19  # multiply-adds that pay for one more thread
_WAVE_WORK = 1 << 34  # multiply-adds for each thread between two chances for Python to see Ctrl-C
_KEPT_SCRATCH = 64 << 20  # bytes that a calling thread may hold on to between calls
_local = threading.local()


def launch(task: Any, v: Variant, job: tuple[Any, ...], count: int, work: int, scratch: int = 0) -> None:
    """Run `task(v, job, index, scratch)` for every index below `count`.

    `work` is the cost of all of them in multiply-adds, and `scratch` the bytes that each thread needs.
    """
    if count == 0:
        return
    function = compiled(task, v, type(job))
    threads = min(count, work // _THREAD_WORK)
    threads = min(threads, thread_count()) if threads > 1 else 1
    step = -(-scratch // 64) * 64
    memory, start = _scratch(step * threads)  # noqa: RUF059 (the name keeps the memory alive)
    words = [0] * HEADER
    _flatten(job, words)
    words[THREADS], words[SCRATCH], words[SCRATCH_STEP] = threads, start, step
    wave = max(count * _WAVE_WORK // max(work, 1), 4) * threads
    for first in range(0, count, wave):
        block = array.array("q", words)
        block.frombytes(bytes(8 * LINE * (threads + 1)))
        address = block.buffer_info()[0]
        block[FIRST], block[COUNT], block[CLAIMED] = first, min(wave, count - first), address + 8 * (len(words) + LINE)
        _run(function, block, address, threads)


def _flatten(job: tuple[Any, ...], words: list[int]) -> None:
    for field in job:
        if type(field) is int:
            words.append(field)
        elif isinstance(field, np.ndarray):
            words.append(address_of(field))
        elif isinstance(field, tuple):
            _flatten(field, words)
        elif isinstance(field, float):
            words.extend(struct.unpack("q", struct.pack("d", field)))
        else:
            words.append(0 if field is None else int(field))


def _scratch(size: int) -> tuple[object, int]:
    """Memory and its first aligned address. It is reused, because fresh pages cost more than a small kernel."""
    kept = getattr(_local, "scratch", None)
    if kept is None or len(kept[0]) < size + 64:
        memory = np.empty(size + 64, np.uint8)
        kept = memory, -(-address_of(memory) // 64) * 64
        if size <= _KEPT_SCRATCH:
            _local.scratch = kept
    return kept


def _run(function: CFunction, block: "array.array[int]", address: int, threads: int) -> None:
    settings = current()
    if settings.affinity is not None:
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, settings.affinity)
        try:
            pool.run(function, address, threads)
        finally:
            os.sched_setaffinity(0, before)
    elif threads == 1:
        function.call(address, 0)
    elif threads <= (settings.host_threads or 0) and not pool.forked and (team := _host_team()):
        start, block[NUMBER] = team
        start(function.address, address, threads, 0)
    else:
        pool.run(function, address, threads)


def _host_team() -> tuple[Any, int] | None:
    """PyTorch's idle workers spin on the cores, so work goes to them rather than to threads beside them."""
    return _openmp(getattr(sys.modules.get("torch._C"), "__file__", None))


@functools.cache
def _openmp(library: str | None) -> tuple[Any, int] | None:
    """`GOMP_parallel` and the address of `omp_get_thread_num`, if a loaded library links to a runtime with them."""
    runtime = ctypes.CDLL(library) if library else None
    start, number = (getattr(runtime, name, None) for name in ("GOMP_parallel", "omp_get_thread_num"))
    if start is None or number is None:
        return None
    start.argtypes, start.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return start, ctypes.cast(number, ctypes.c_void_p).value or 0
