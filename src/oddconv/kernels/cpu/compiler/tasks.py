"""A kernel as a C function that runs its tasks.

A kernel is `task(v, job, index)`, or `task(v, job, index, scratch)` if it needs memory of the running thread's own.
`job` and `scratch` are NamedTuples whose annotations give their types. The C function takes a block of 64-bit
words and the number of the running thread. The block is a header, and then the values that change from call to call.

`JOB` points to the fields of `job` and then of `scratch`, two words for each: a place in the block, and a number to
add to what is there. So a job is laid out once, and a call only fills in the block. The pointers of `scratch`
count from the thread's own memory.

Each thread has a run of consecutive tasks, and helps with the others' once its own are done. So neighbouring
tasks share their inputs in one core's cache, and from call to call a core writes the memory that it wrote before.
Only the first `THREADS` threads have scratch memory. Any others that a team brings along return at once.
"""

import functools
import itertools
import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from numba import types
from numba.core import cgutils

from oddconv.kernels.cpu.compiler.halves import HalfPointer
from oddconv.kernels.cpu.compiler.jit import CFunction, Source, c_function
from oddconv.kernels.cpu.compiler.native import (
    I64,
    Pointer,
    Variant,
    VariantType,
    call_c,
    fetch_add,
    int64s_at,
    intrinsic,
    llvm_type,
    registers,
)
from oddconv.kernels.cpu.compiler.translate import routine

# The header. ZERO holds 0, for the fields that are constants. CLAIMED points to a count for each thread's run.
# NUMBER, unless null, is a C function that tells the thread's number, for callers that cannot pass it.
ZERO, JOB, FIRST, COUNT, THREADS, CLAIMED, NUMBER, SCRATCH, SCRATCH_STEP = range(9)
HEADER = 9
LINE = 16  # words between two counts, so that no two share a cache line

Halves: TypeAlias = tuple[tuple[int, str], ...]  # the number and dtype of each job field that points to a half type


class Entry(NamedTuple):
    """All that decides a kernel's C function."""

    task: Callable[..., None]
    v: Variant
    job: type
    scratch: type | None
    halves: Halves


@functools.cache
def compiled(entry: Entry) -> CFunction:
    """A kernel's C function, loaded into this process."""
    return c_function(*source(entry))


def source(entry: Entry) -> Source:
    """A kernel's C function, to be compiled for any processor."""
    task = entry.task
    run = routine(task)
    unpack = _unpacker(entry.v, entry.job, entry.scratch, entry.halves)

    def claim_tasks(block: int, number: int) -> None:
        header = int64s_at(block)
        alone = registers(0)
        if header[NUMBER]:
            number = call_c(header[NUMBER], 0, 0)
        if number >= header[THREADS]:
            return
        v, job, scratch = unpack(header, int64s_at(header[JOB]), header[SCRATCH] + number * header[SCRATCH_STEP])
        count = header[COUNT]
        threads = header[THREADS]
        alone[0] = 0
        for turn in range(threads):
            owner = (number + turn) % threads
            claimed = int64s_at(header[CLAIMED]) + owner * LINE if threads > 1 else alone
            while True:
                index = owner * count // threads + fetch_add(claimed, 1)
                if index >= (owner + 1) * count // threads:
                    break
                run(v, job, header[FIRST] + index, *scratch)

    label = ".".join([*task.__module__.split(".")[-2:], task.__name__]).replace("._", ".").strip("_")
    records = (entry.job,) if entry.scratch is None else (entry.job, entry.scratch)
    return Source(claim_tasks, label, (entry.v, entry.halves), task, records)


def element(v: Variant, hint: Any) -> str | None:
    """The dtype that a field of this annotation points to; None if it is no pointer."""
    if typing.get_origin(hint) is not typing.Annotated:
        return None
    name: str = hint.__metadata__[0]
    return v.dtype if name == "float" else name


def _numba_type(v: Variant, hint: Any, halves: Iterator[str | None]) -> Any:
    if hint not in (int, float) and not element(v, hint):
        fields = [_numba_type(v, field, halves) for field in hint.__annotations__.values()]
        return types.BaseTuple.from_types(fields, hint)
    if half := next(halves):
        return HalfPointer(half)
    if dtype := element(v, hint):
        return Pointer(getattr(types, dtype))
    return types.int64 if hint is int else types.float64


def _emit_field(builder: Any, kind: Any, words: Iterator[Any], moved_by: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        value = llvm_type(kind)(None)
        for i, field in enumerate(kind):
            value = builder.insert_value(value, _emit_field(builder, field, words, moved_by), i)
        return value
    if isinstance(kind, (Pointer, HalfPointer)):
        return builder.inttoptr(builder.add(next(words), moved_by), llvm_type(kind))
    return builder.bitcast(next(words), llvm_type(kind))


def _unpacker(v: Variant, job: type, scratch: type | None, halves: Halves) -> Callable[..., Any]:
    """The operation that reads (variant, job, (scratch,)) for the thread whose memory is at `own`."""

    def unpack(block: Any, fields: Any, own: Any) -> Any:
        by_field = map(dict(halves).get, itertools.count())
        job_type = _numba_type(v, job, by_field)
        scratch_type = types.Tuple([_numba_type(v, scratch, by_field)] if scratch else [])

        def emit(builder: Any, block: Any, fields: Any, own: Any) -> Any:
            def word(pointer: Any, place: Any) -> Any:
                return builder.load(builder.gep(pointer, [place]))

            words = (
                builder.add(word(block, word(fields, I64(i))), word(fields, I64(i + 1))) for i in itertools.count(0, 2)
            )
            parts = _emit_field(builder, job_type, words, I64(0)), _emit_field(builder, scratch_type, words, own)
            return cgutils.pack_struct(builder, [cgutils.voidptr_t(None), *parts])

        return types.Tuple([VariantType(v), job_type, scratch_type]), emit

    return intrinsic(unpack)
