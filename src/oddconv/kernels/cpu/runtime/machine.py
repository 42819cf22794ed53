"""The processor's vector registers and caches, from which every tile size follows."""

import functools
import os
import platform
from collections.abc import Iterable, Iterator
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
_CPUS = Path("/sys/devices/system/cpu")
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


def _number(file: Path, base: int = 10) -> int:
    """A number that Linux reports of a processor: plain, in KiB, or a bit mask. 0 if it does not say."""
    try:
        return int(file.read_text().strip().removesuffix("K").replace(",", ""), base)
    except (OSError, ValueError):
        return 0


def with_caches(machine: Machine, processors: Iterable[int], root: Path = _CPUS) -> Machine:
    """A machine with the data caches of the fastest of these processors, as far as Linux describes them under `root`.

    Where big and little cores are mixed, the big ones do most of the tasks. A cache that several cores share is
    divided among them. The hyper-threads of a core count as one.
    """
    cpu = max((root / f"cpu{number}" for number in sorted(processors)), key=lambda cpu: _number(cpu / "cpu_capacity"))
    threads = max(_number(cpu / "topology/thread_siblings", 16).bit_count(), 1)
    shares = {}
    for cache in cpu.glob("cache/index*"):
        cores = max(_number(cache / "shared_cpu_map", 16).bit_count() // threads, 1)
        with suppress(OSError):
            if (cache / "type").read_text().strip() != "Instruction":
                shares[_number(cache / "level")] = (_number(cache / "size") << 10) // cores
    return machine._replace(l1_bytes=shares.get(1) or machine.l1_bytes, l2_bytes=shares.get(2) or machine.l2_bytes)


@functools.cache
def _detected() -> Machine:
    machine = INSTRUCTION_SETS[instruction_set()]._replace(bfloat16_dot=bool(features() & {"avx512bf16", "bf16"}))
    return with_caches(machine, os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine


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
