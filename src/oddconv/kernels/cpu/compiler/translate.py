"""From Python to an object file: Numba writes the LLVM code of each function, and LLVM optimises the whole once.

`numba.njit` would optimise and assemble a callee again at every level that links it, and again for each
integer literal that it is called with. That makes a kernel's first call several times slower.
"""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from llvmlite import binding, ir
from numba import extending
from numba.core import codegen, compiler, compiler_lock, config, types
from numba.core.registry import cpu_target

from oddconv.kernels.cpu.compiler import deferred

Function = TypeVar("Function", bound=Callable[..., Any])


def numba_intrinsic(typer: Callable[..., Any], like: Callable[..., Any]) -> Any:
    """Register `typer(context, *types)` under the name and parameters of `like`."""
    own = inspect.signature(like)
    first = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(typer)["__signature__"] = own.replace(parameters=[first, *own.parameters.values()])
    typer.__name__, typer.__doc__ = like.__name__, like.__doc__
    return extending.intrinsic(typer)


class _Unlinked(codegen.CodeLibrary):  # type: ignore[misc]
    """Receives one function's LLVM code from Numba, and only keeps it."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.code = ""
        self.callees: list[Any] = []

    def add_ir_module(self, module: Any) -> None:
        self.code = str(module)

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def get_llvm_str(self) -> str:
        return self.code

    def finalize(self, *_: Any) -> None:
        """There is no machine code to finish, look up or show."""

    get_function = get_asm_str = finalize


def _translate(function: Callable[..., Any], arguments: tuple[Any, ...], force_inline: bool = False) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt = False
    flags.error_model = "numpy"
    flags.forceinline = force_inline
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_internal(*contexts, _Unlinked(function.__name__), function, arguments, None, flags, {})


def routine(function: Function, force_inline: bool = False) -> Function:
    """Make a function callable from kernels."""
    translated: dict[tuple[Any, ...], Any] = {}

    def typer(context: Any, *given: Any) -> Any:
        arguments = tuple(map(types.unliteral, given))
        if arguments not in translated:
            translated[arguments] = _translate(function, arguments, force_inline)
        result = translated[arguments]

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal_no_propagate(builder, result.fndesc, result.signature, values)[1]

        return result.signature.return_type(*arguments), generate

    return cast(Function, numba_intrinsic(typer, function))


def inline(function: Function) -> Function:
    """Make a function callable from kernels, and always inline it."""
    return routine(function, force_inline=True)


def _closure(library: Any, seen: set[int]) -> Iterator[Any]:
    if id(library) not in seen:
        seen.add(id(library))
        yield library
        for callee in getattr(library, "callees", ()):
            yield from _closure(callee, seen)


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """Turn Numba's compiler on for a `with` block.

    NUMBA_DISABLE_JIT is for debugging a user's own functions, but it also stops Numba compiling its built-ins.
    """
    disabled = config.DISABLE_JIT
    config.DISABLE_JIT = False
    try:
        yield
    finally:
        config.DISABLE_JIT = disabled


@contextmanager
def _no_collections() -> Iterator[None]:
    """Pause the garbage collector for a `with` block.

    Numba makes many objects that last, and with PyTorch loaded a tenth of its time would go on looking at them.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def link(function: Callable[..., Any], symbol: str, features: frozenset[str]) -> Any:
    """An LLVM module that exports a function of 64-bit integers, with C's calling convention, and nothing else.

    `features` are those of the processor that will run it.
    """
    word = ir.IntType(64)
    count = function.__code__.co_argcount
    context = cpu_target.target_context
    with compiler_lock.global_compiler_lock, _jit_enabled(), _no_collections():
        context.refresh()
        result = _translate(function, (types.int64,) * count)
        outer = result.library.create_ir_module(symbol)
        entry = ir.Function(outer, ir.FunctionType(ir.VoidType(), [word] * count), symbol)
        builder = ir.IRBuilder(entry.append_basic_block())
        context.call_internal_no_propagate(builder, result.fndesc, result.signature, entry.args)
        builder.ret_void()
        module = binding.parse_assembly(str(outer))
        for library in _closure(result.library, set()):
            module.link_in(binding.parse_assembly(library.get_llvm_str()))
        operations = result.library.create_ir_module("operations")
        deferred.define(operations, [each.name for each in module.functions if each.is_declaration], features)
        module.link_in(binding.parse_assembly(str(operations)))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    return module


def optimise(module: Any, target: Any, features: str) -> None:
    """Run LLVM's optimiser on the linked module.

    Tuning for no processor in particular keeps LLVM from unrolling loops that are already vectors.
    """
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = binding.create_pass_builder(target.create_target_machine(features=features), options)
    passes.getModulePassManager().run(module, passes)
