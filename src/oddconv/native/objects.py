"""Compiling tasks and the planner as position-independent object files, for any target."""

import functools
from typing import NamedTuple

from llvmlite import binding

from oddconv.kernels import disk
from oddconv.kernels.cpu.compiler import translate
from oddconv.kernels.cpu.compiler.jit import Source
from oddconv.native.targets import Target

_FORM = 1  # in the cache's names; raise it when this module compiles differently


class ObjectFile(NamedTuple):
    symbol: str
    content: bytes


@functools.cache
def _initialise() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def symbol_of(source: Source, target: Target) -> str:
    return source.symbol((_FORM, target.triple, target.cpu))


def compile_for(source: Source, target: Target) -> ObjectFile:
    """A function's object file, from the cache if that has it. Its one symbol is hidden outside the library."""
    symbol = symbol_of(source, target)
    content = disk.read(symbol)
    if content is None:
        machine, module = optimised(source, target)
        content = bytes(machine.emit_object(module))
        disk.write(symbol, content)
    return ObjectFile(symbol, content)


def optimised(source: Source, target: Target) -> tuple[binding.TargetMachine, binding.ModuleRef]:
    """A function's LLVM module, and what turns that into the target's machine code or assembly."""
    _initialise()
    symbol = symbol_of(source, target)
    back_end = binding.Target.from_triple(target.triple)
    machine = back_end.create_target_machine(target.cpu, "", 3, "pic", "small")
    module = translate.link(source.function, symbol, target.needs)
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    module.get_function(symbol).visibility = "hidden"
    translate.optimise(module, back_end, target.features)
    return machine, module
