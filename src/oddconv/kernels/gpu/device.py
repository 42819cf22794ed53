"""Which device a call is for, and whether Triton can run there.

A problem names no device, so `run_on` holds it for the kernels that are asked for a score.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch

from oddconv.kernels.gpu.failures import warn_of_fallback

_OLDEST_TRITON = (3, 4)  # earlier ones take no structured constants
_OLDEST_NVIDIA = (7, 5)
_AMD_CARDS = ("gfx90a", "gfx942")

_current: ContextVar[torch.device | None] = ContextVar("oddconv_device", default=None)


def shared_by(operands: Mapping[str, Any]) -> torch.device:
    """The one device of the tensors among `operands`."""
    (first, device), *others = (
        (name, part.device)
        for name, operand in operands.items()
        for part in (operand if isinstance(operand, tuple) else (operand,))
        if isinstance(part, torch.Tensor)
    )
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other} but {first} is on {device}; move it with .to('{device}')")
    return device


def run_on(device: torch.device, function: Callable[[], Any]) -> Any:
    """Call with `device` current, since Triton launches on the current one, and with no autograd or autocast."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run_on(device, function)
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            return run_on(device, function)
    token = _current.set(device)
    try:
        with torch.set_grad_enabled(False):
            return function()
    finally:
        _current.reset(token)


def current() -> torch.device:
    """The device of the call in progress. Outside one, the current CUDA device if there is any."""
    if (device := _current.get()) is not None:
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on `device`, or None if they can."""
    if os.environ.get("ODDCONV_TRITON") == "0":
        return "ODDCONV_TRITON is 0"
    if device.type == "cuda":
        return _card_obstacle(device) or _triton_obstacle()
    if device.type == "cpu" and _interpreted():
        return _triton_obstacle()
    return f"needs a CUDA device, got {device.type}"


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _card_obstacle(device: torch.device) -> str | None:
    """Only those cards are admitted for which every kernel is known to compile and fit."""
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
