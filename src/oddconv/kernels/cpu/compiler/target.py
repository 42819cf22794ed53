"""The processor that LLVM compiles for."""

import ctypes
import functools
import platform
import sys

from llvmlite import binding
from numba.core import codegen, config

_AT_HWCAP2 = 26  # Linux's second word of the features that every core has
_HWCAP2_BF16 = 1 << 14  # on 64-bit Arm


@functools.cache
def llvm_target() -> tuple[str, str]:
    """LLVM's CPU name and feature string. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override them."""
    name = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    return name, _host_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def _host_features() -> str:
    """This processor's feature string. On Arm, LLVM looks for only a few features, and bfloat16 is not among them."""
    found: str = codegen.get_host_cpu_features()
    if (sys.platform, platform.machine()) != ("linux", "aarch64"):
        return found
    read_word = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return f"{found},+bf16".lstrip(",") if read_word(_AT_HWCAP2) & _HWCAP2_BF16 else found


def features() -> frozenset[str]:
    """The enabled CPU features. Every 64-bit Arm has NEON, though LLVM cannot tell on every system."""
    enabled = {feature[1:] for feature in llvm_target()[1].split(",") if feature.startswith("+")}
    return frozenset(enabled | {"neon"} if platform.machine().lower() in ("arm64", "aarch64") else enabled)
