"""The processor that LLVM compiles for."""

import functools
import platform

from llvmlite import binding
from numba.core import codegen, config


@functools.cache
def llvm_target() -> tuple[str, str]:
    """LLVM's CPU name and feature string. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override them."""
    name = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    return name, codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def features() -> frozenset[str]:
    """The enabled CPU features. Every 64-bit Arm has NEON, though LLVM cannot tell on every system."""
    enabled = {feature[1:] for feature in llvm_target()[1].split(",") if feature.startswith("+")}
    return frozenset(enabled | {"neon"} if platform.machine().lower() in ("arm64", "aarch64") else enabled)
