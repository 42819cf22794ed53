"""A kernel as a C function: compiled once for each variant, kept on disk, and loaded into this process.

A kernel is `task(v, job, index, scratch)`. `job` is a NamedTuple whose annotations give its types, and
`scratch` is the address of the running thread's own memory. The C function takes one block of 64-bit words,
a header followed by the job's fields, and the number of the running thread.

Each thread has a run of consecutive tasks, and helps with the others' once its own are done. So neighbouring
tasks share their inputs in one core's cache, and from call to call a core writes the memory that it wrote before.
"""

import ctypes
import functools
import itertools
import logging
import os
import threading
import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import binding
from numba.core import cgutils, config, types

from oddconv.kernels.cpu import cache, compiler, machine
from oddconv.kernels.cpu.native import (
    I64,
    Pointer,
    Variant,
    VariantType,
    call_c,
    fetch_add,
    int64s_at,
    intrinsic,
    llvm_type,
)

# The header. CLAIMED points to a count for each thread's run. NUMBER, unless null, is a C function that tells
# the thread's number, for callers that cannot pass it.
FIRST, COUNT, THREADS, CLAIMED, NUMBER, SCRATCH, SCRATCH_STEP = range(7)
HEADER = 7
LINE = 16  # words between two counts, so that no two share a cache line

_log = logging.getLogger("oddconv.compile")
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that is half way through
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class CFunction(NamedTuple):
    address: int
    call: Callable[..., None]  # releases the GIL


_loaded: dict[str, CFunction] = {}


def _target_machine() -> Any:
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(*machine.llvm_target(), 3, relocation, "jitdefault", jit=True)


@functools.cache
def _engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_mcjit_compiler(
        binding.parse_assembly(""), _target_machine(), config.USE_LLVMLITE_MEMORY_MANAGER
    )


def c_function(function: Callable[..., None], label: str, variant: object = None) -> CFunction:
    """Compile a function of 64-bit integers, unless the cache has it."""
    symbol = cache.name(label, variant)
    with _lock:
        if symbol not in _loaded:
            engine, code = _engine(), cache.read(symbol)
            if code is None:
                _log.info("compiling %s for this processor", label)
                module = compiler.link(function, symbol)
                compiler.optimise(module, binding.Target.from_triple(module.triple), machine.llvm_target()[1])
                code = _target_machine().emit_object(module)
                cache.write(symbol, code)
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            address = engine.get_function_address(symbol)
            prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * function.__code__.co_argcount)
            _loaded[symbol] = CFunction(address, prototype(address))
        return _loaded[symbol]


@functools.cache
def compiled(task: Callable[..., None], v: Variant, job: type) -> CFunction:
    """The C function that runs a kernel's tasks."""
    return c_function(entry(task, v, job), f"{task.__module__.rpartition('.')[2]}.{task.__name__.lstrip('_')}", v)


def entry(task: Callable[..., None], v: Variant, job: type) -> Callable[[int, int], None]:
    run, unpack = compiler.routine(task), _unpacker(v, job)

    def claim_tasks(block: int, number: int) -> None:
        header = int64s_at(block)
        v, job = unpack(header + HEADER)
        if header[NUMBER]:
            number = call_c(header[NUMBER], 0, 0)
        count, threads, scratch = header[COUNT], header[THREADS], header[SCRATCH] + number * header[SCRATCH_STEP]
        for turn in range(threads):
            owner = (number + turn) % threads
            claimed = int64s_at(header[CLAIMED]) + owner * LINE
            while True:
                index = owner * count // threads + fetch_add(claimed, 1)
                if index >= (owner + 1) * count // threads:
                    break
                run(v, job, header[FIRST] + index, scratch)

    return claim_tasks


def _numba_type(v: Variant, hint: Any) -> Any:
    if hint in (int, float):
        return types.int64 if hint is int else types.float64
    if typing.get_origin(hint) is typing.Annotated:
        return Pointer(getattr(types, v.dtype if hint.__metadata__[0] == "float" else hint.__metadata__[0]))
    return types.BaseTuple.from_types([_numba_type(v, field) for field in hint.__annotations__.values()], hint)


def _emit_field(builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    if isinstance(kind, types.BaseTuple):
        value = llvm_type(kind)(None)
        for i, field in enumerate(kind):
            value = builder.insert_value(value, _emit_field(builder, field, words), i)
        return value
    return (builder.inttoptr if isinstance(kind, Pointer) else builder.bitcast)(next(words), llvm_type(kind))


def _unpacker(v: Variant, job: type) -> Callable[..., Any]:
    """The operation that reads (variant, job) from a block's words."""

    def unpack(pointer: Any) -> Any:
        kind = _numba_type(v, job)

        def emit(builder: Any, pointer: Any) -> Any:
            words = (builder.load(builder.gep(pointer, [I64(i)])) for i in itertools.count())
            return cgutils.pack_struct(builder, [cgutils.voidptr_t(None), _emit_field(builder, kind, words)])

        return types.Tuple([VariantType(v), kind]), emit

    return intrinsic(unpack)
