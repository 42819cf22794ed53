"""The processor's vector registers and caches, from which every tile size follows."""

import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from oddconv.dispatch import registry
from oddconv.kernels.cpu.compiler.target import features, llvm_target


class Machine(NamedTuple):
    vector_bytes: int
    registers: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    bfloat16_dot: bool = False


INSTRUCTION_SETS = {
    "AVX-512": Machine(64, 32),
    "AVX2": Machine(32, 16),
    "NEON": Machine(16, 32),
    "SSE": Machine(16, 16),
}
_forced: list[Machine] = []


def processor() -> str:
    """The processor's name, and LLVM's name for its design."""
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).split(":", 1)[1].strip()
    return f"{name} ({llvm_target()[0]})"


def instruction_set() -> str:
    """The widest of `INSTRUCTION_SETS` that we compile for here."""
    if "neon" in features():
        return "NEON"
    return "AVX-512" if "avx512f" in features() else "AVX2" if "avx" in features() else "SSE"


@functools.cache
def _detected() -> Machine:
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if level in ("1", "2") and kind != "Instruction" and (kib := int(size.removesuffix("K"))):
                sizes[f"l{level}_bytes"] = kib << 10
    return INSTRUCTION_SETS[instruction_set()]._replace(**sizes, bfloat16_dot=bool(features() & {"avx512bf16", "bf16"}))


def host() -> Machine:
    """The machine for which tiles are sized: this one, unless `forced` names another."""
    return _forced[-1] if _forced else _detected()


@contextmanager
def forced(machine: Machine) -> Iterator[None]:
    """Shape the kernels for another machine. LLVM splits its vectors into this one's, so they still run."""
    _forced.append(machine)
    registry.forget()
    try:
        yield
    finally:
        _forced.pop()
        registry.forget()
