"""The processor that LLVM compiles for."""

import functools

from llvmlite import binding
from numba.core import codegen, config


@functools.cache
def llvm_target() -> tuple[str, str]:
    """The design and the features. Numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override them."""
    name = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    return name, codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
