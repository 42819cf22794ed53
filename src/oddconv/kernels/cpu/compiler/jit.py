"""A Python function of 64-bit integers as a C function: compiled once, kept on disk, and loaded into this process."""

import ctypes
import functools
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding
from numba.core import config

from oddconv.kernels import disk
from oddconv.kernels.cpu import compiler
from oddconv.kernels.cpu.compiler import cache, translate
from oddconv.kernels.cpu.compiler.target import features, llvm_target

_log = logging.getLogger("oddconv.compile")
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that is half way through
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class CFunction(NamedTuple):
    address: int
    call: Callable[..., None]  # releases the GIL


class Source(NamedTuple):
    """A function of 64-bit integers to compile. `task` is the kernel that it runs, if any, on these `records`."""

    function: Callable[..., None]
    label: str
    variant: object = None
    task: Callable[..., None] | None = None
    records: tuple[type, ...] = ()

    def symbol(self, target: object = None) -> str:
        """Its name in the cache and in its object file. `target` is any processor but this one."""
        kernel = self.task or self.function
        modules = [kernel.__module__, *(record.__module__ for record in self.records)]
        return cache.name(self.label, (self.variant, target), Path(kernel.__code__.co_filename), modules)


_loaded: dict[str, CFunction] = {}


def _target_machine() -> Any:
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(*llvm_target(), 3, relocation, "jitdefault", jit=True)


@functools.cache
def _engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_mcjit_compiler(
        binding.parse_assembly(""), _target_machine(), config.USE_LLVMLITE_MEMORY_MANAGER
    )


def c_function(
    function: Callable[..., None],
    label: str,
    variant: object = None,
    task: Callable[..., None] | None = None,
    records: tuple[type, ...] = (),
) -> CFunction:
    """Compile a `Source` for this processor, unless the cache has it, and load it."""
    symbol = Source(function, label, variant, task, records).symbol()
    with _lock:
        if symbol not in _loaded:
            engine, code = _engine(), disk.read(symbol)
            if code is None:
                _log.info("compiling %s for this processor", label)
                disk.write(symbol, code := _machine_code(function, label, symbol))
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            address = engine.get_function_address(symbol)
            prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * function.__code__.co_argcount)
            _loaded[symbol] = CFunction(address, prototype(address))
        return _loaded[symbol]


def _machine_code(function: Callable[..., None], label: str, symbol: str) -> bytes:
    try:
        module = translate.link(function, symbol, features())
        translate.optimise(module, binding.Target.from_triple(module.triple), llvm_target()[1])
        code: bytes = _target_machine().emit_object(module)
    except Exception as error:  # private parts that have changed can fail in any way
        raise RuntimeError(f"{label} does not compile ({type(error).__name__}). {compiler.which_numba()}") from error
    return code
