"""The processors that a library can be built for."""

import platform
import sys
from typing import NamedTuple

from oddconv.kernels.cpu.compiler.target import features
from oddconv.kernels.cpu.runtime.machine import INSTRUCTION_SETS, Machine, host


class Target(NamedTuple):
    """A kind of processor, on Linux with glibc 2.17 or newer."""

    name: str
    architecture: str  # as in a target triple
    cpu: str  # LLVM's name for the least processor that runs it
    level: int  # of x86-64, which the library checks when it loads; 0 for Arm
    needs: frozenset[str]  # the features by which we know that this machine runs it
    machine: Machine

    @property
    def triple(self) -> str:
        return f"{self.architecture}-unknown-linux-gnu"

    @property
    def features(self) -> str:
        """`needs`, as LLVM spells them."""
        return ",".join(f"+{feature}" for feature in sorted(self.needs))

    @property
    def runs_here(self) -> bool:
        return sys.platform == "linux" and platform.machine() == self.architecture and self.needs <= features()


def _x86(level: int, needs: str, instruction_set: str) -> Target:
    name = f"x86-64-v{level}"
    return Target(name, "x86_64", name, level, frozenset(needs.split()), INSTRUCTION_SETS[instruction_set])


TARGETS = {
    each.name: each
    for each in (
        _x86(2, "sse4.2 popcnt", "SSE"),
        _x86(3, "avx2 fma bmi2 f16c", "AVX2"),
        _x86(4, "avx512f avx512bw avx512dq avx512vl", "AVX-512"),
        Target("aarch64", "aarch64", "cortex-a72", 0, frozenset({"neon"}), INSTRUCTION_SETS["NEON"]),
    )
}


def target_named(name: str | None) -> Target:
    """The target of that name. By default the best that this machine runs, with tiles for its caches."""
    if name is not None and name not in TARGETS:
        raise ValueError(f"the target must be one of {', '.join(TARGETS)}, got {name!r}")
    if name is not None:
        return TARGETS[name]
    usable = [each for each in TARGETS.values() if each.runs_here]
    if not usable:
        raise ValueError(f"libraries are built for Linux on {', '.join(TARGETS)}, which this is not; name a --target")
    caches = host()
    return usable[-1]._replace(machine=usable[-1].machine._replace(l1_bytes=caches.l1_bytes, l2_bytes=caches.l2_bytes))
