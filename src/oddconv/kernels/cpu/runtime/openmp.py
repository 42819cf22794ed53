"""Finding the OpenMP runtime that PyTorch's threads belong to.

Its idle workers spin on the cores, so work goes to them rather than to threads beside them. GNU's, LLVM's and Intel's
runtimes all start a team through `GOMP_parallel`, except on Windows.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_STATUS = Path("/proc/self/stat")
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


class Runtime(NamedTuple):
    parallel: Callable[[int, int, int, int], None]  # takes a C function, its argument, the team's size, and flags
    parallel_address: int
    thread_number: int  # the address of `omp_get_thread_num`


@functools.cache
def of_pytorch() -> Runtime | None:
    library = getattr(sys.modules.get("torch._C"), "__file__", None)
    return linked_to(library) if library else None


def linked_to(library: str) -> Runtime | None:
    """The runtime that a shared library is or links to, if it has one that is safe to use.

    A forked child has none of its parent's workers. LLVM's and Intel's runtimes start new ones, but GNU's would wait
    for the old ones for ever. So GNU's is used only in a process that is known not to be such a child.
    """
    parallel = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
    if parallel is None:
        return None
    runtime = _library_of(parallel)  # a process can have several, and thread numbers must come from the same one
    if not hasattr(runtime, "__kmpc_fork_call") and _may_be_forked():
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    addresses = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in (parallel, runtime.omp_get_thread_num))
    return Runtime(parallel, *addresses)


def _library_of(function: object) -> ctypes.CDLL:
    """The shared library that defines a C function."""
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(function, found)
    return ctypes.CDLL(os.fsdecode(found[0] or b""))


def _may_be_forked() -> bool:
    """Whether this process may be a fork of another. Only Linux's /proc can rule out a fork from before our import."""
    try:
        return bool(int(_STATUS.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return True
