"""A card that is not there. Triton compiles for it, and its real driver and launcher run on CPU tensors.

An NVIDIA card is `libcuda.c`, which records each launch and runs nothing. For AMD's, kernels are only compiled.
"""

import ctypes
import importlib.util
import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

# The most shared memory that one block may have: from the table of compute capabilities in NVIDIA's CUDA guide,
# and the size of the local data share in AMD's.
SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
SHARED_KIB |= {"gfx90a": 64, "gfx942": 64}
STREAM = 0x5700
OUT_OF_MEMORY, INVALID_IMAGE, NO_BINARY, ILLEGAL_ADDRESS, OUT_OF_RESOURCES = 2, 200, 209, 700, 701


class _Config(ctypes.Structure):
    """The beginning of CUlaunchConfig."""

    _fields_ = [
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    ]


_OnLaunch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


class Launch(NamedTuple):
    """All that the driver is told."""

    function: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    stream: int
    parameters: tuple[bytes, ...]


class Card:
    def __init__(self, name, folder):
        self.name = name
        self.is_amd = name.startswith("gfx")
        self.compiled = {}  # each variant's kernel name and code, by Triton's hash
        self.launches = []
        self.launch_result = 0
        self.through_triton = 0  # how many launches Triton has looked up
        self._sizes = {}
        self._activate(self._amd_driver() if self.is_amd else self._nvidia_driver(folder))

    def _amd_driver(self):
        from triton.backends.compiler import GPUTarget

        torch.version.hip = "stub"
        return SimpleNamespace(get_current_target=lambda: GPUTarget("hip", self.name, 64))

    def _nvidia_driver(self, folder):
        headers = Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia" / "include"
        source = Path(__file__).with_name("libcuda.c")
        library = folder / "libcuda.so.1"
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        (folder / "libcuda.so").symlink_to(library)
        os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
        stub = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        self._callback = _OnLaunch(self._record)
        ctypes.c_void_p.in_dll(stub, "on_launch").value = ctypes.cast(self._callback, ctypes.c_void_p).value
        ctypes.c_int.in_dll(stub, "shared_bytes").value = SHARED_KIB[self.name] << 10
        self.load_result = ctypes.c_int.in_dll(stub, "load_result")

        from triton.backends.nvidia.driver import CudaDriver

        driver = CudaDriver()
        driver.get_device_capability = lambda device: divmod(int(self.name.removeprefix("sm_")), 10)
        return driver

    def _activate(self, driver):
        import triton

        from tests.gpu.declared import declared

        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: STREAM
        triton.runtime.driver.set_active(driver)
        for name, kernel in declared().items():
            kernel.jitted.run = self._noting(name, kernel.jitted.run)

    def _noting(self, name, run):
        def noted(warmup, **arguments):
            code = run(warmup=True, **arguments)
            self.compiled[code.hash] = name, code
            self.through_triton += 1
            return code if self.is_amd else run(warmup=warmup, **arguments)

        return noted

    def _record(self, config, function, parameters):
        config = config.contents
        values = tuple(ctypes.string_at(parameters[i], size) for i, size in enumerate(self._parameter_sizes(function)))
        self.launches.append(
            Launch(function, tuple(config.grid), tuple(config.block), config.shared, config.stream, values)
        )
        return self.launch_result

    def _parameter_sizes(self, function):
        """In bytes, as the compiled code declares them."""
        if function not in self._sizes:
            ptx = next(code.asm["ptx"] for _, code in self.compiled.values() if code.function == function)
            signature = ptx[ptx.index(".entry") :].partition(")")[0]
            self._sizes[function] = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", signature)]
        return self._sizes[function]
