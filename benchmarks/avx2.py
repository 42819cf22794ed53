"""Holding oddconv and its peers to AVX2, on a processor that has more. Each reads its setting when it is imported.

onnxruntime has no such setting. It keeps its wider kernels, for our standard nodes too.
"""

import os
import sys

import torch

from oddconv.kernels.cpu.runtime import machine

SETTINGS = {
    "NUMBA_CPU_NAME": "x86-64-v3",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sse3,+sse4.1,+sse4.2,+ssse3",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # PyTorch's convolutions, and OpenVINO
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",  # PyTorch's matrix products, and so spconv's
    "OPENBLAS_CORETYPE": "Haswell",
}


def is_held() -> bool:
    return SETTINGS.items() <= os.environ.items()


def hold() -> None:
    """Start this command again with the settings, unless AVX2 is all that it has."""
    if machine.instruction_set() == "AVX-512" and not is_held():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **SETTINGS})
    found = machine.instruction_set(), torch.backends.cpu.get_cpu_capability()
    if found != ("AVX2", "AVX2"):
        sys.exit("--avx2 cannot be honoured here: oddconv uses {} and PyTorch {}".format(*found))
