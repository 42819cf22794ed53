"""Which device a call is for, and whether Triton can run there."""

import functools
import os
import re
from typing import NamedTuple

import torch

from oddconv.kernels.gpu.failures import warn_of_fallback

_OLDEST_TRITON = (3, 4)  # earlier ones take no structured constants
_OLDEST_NVIDIA = (7, 5)
_AMD_CARDS = ("gfx90a", "gfx942")
SWITCHED_OFF = "ODDCONV_TRITON is 0"
ALIGNMENT = 16  # bytes; Triton compiles other code for a pointer that is a multiple of it


class Target(NamedTuple):
    device: torch.device
    triton_is_off: bool


def triton_is_off() -> bool:
    """Whether ODDCONV_TRITON is 0.

    Every call asks, and `os.environ.get` takes microseconds to miss a name, so this reads the dict behind it.
    """
    variables = getattr(os.environ, "_data", None)
    if variables is None or os.name != "posix":
        return os.environ.get("ODDCONV_TRITON") == "0"
    return bool(variables.get(b"ODDCONV_TRITON") == b"0")


def target_of(device: torch.device) -> Target:
    return Target(device, triton_is_off())


def current() -> torch.device:
    """The current CUDA device, if there is any."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, during which nothing can be read from the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.cache
def card_name(index: int) -> str:
    """The model of the CUDA device with this index. A CPU tensor's index is -1."""
    return torch.cuda.get_device_name(index) if index >= 0 else "the CPU"


def obstacle(target: Target) -> str | None:
    """Why the Triton kernels cannot run on `target`, or None if they can."""
    device = target.device
    if target.triton_is_off:
        return SWITCHED_OFF
    if device.type == "cuda":
        return _card_obstacle(device) or _triton_obstacle()
    if device.type == "cpu" and _interpreted():
        return _triton_obstacle()
    return f"needs a CUDA device, got {device.type}"


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _card_obstacle(device: torch.device) -> str | None:
    """Why Triton is not used on this card, or None.

    Only those cards are admitted for which every kernel is known to compile and fit.
    """
    if torch.version.hip:
        card = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
        return None if card in _AMD_CARDS else f"needs {' or '.join(_AMD_CARDS)} among AMD's cards, got {card}"
    major, minor = torch.cuda.get_device_capability(device)
    return None if (major, minor) >= _OLDEST_NVIDIA else f"needs compute capability 7.5 or later, got {major}.{minor}"


@functools.cache
def _triton_obstacle() -> str | None:
    try:
        import triton

        if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) >= _OLDEST_TRITON:
            if not _interpreted():
                triton.runtime.driver.active.get_current_target()  # this builds a module with the C compiler
            return None
        reason = f"Triton {triton.__version__} is older than 3.4"
        remedy = "install PyTorch 2.8 or later, which brings a newer one"
    except Exception as error:  # an import, a search for libcuda or a C compiler: each fails in its own way
        reason = f"Triton cannot start ({type(error).__name__}: {error})"
        remedy = "install triton, a C compiler and Python's headers"
    warn_of_fallback(reason, remedy)
    return reason
