"""Which device a call is for, and whether Triton can run there.

A problem names no device, so `run_on` holds it for the kernels that are asked for a score.
"""

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch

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
        return _cuda_obstacle(device)
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    return f"needs a CUDA device, got {device.type}"


@functools.cache
def _cuda_obstacle(device: torch.device) -> str | None:
    if torch.version.hip:
        return "needs an NVIDIA GPU, got a ROCm build of PyTorch"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"needs compute capability 8.0 or later, got {major}.{minor}"
    try:
        _start_triton()
    except Exception as error:  # an import, a search for libcuda or a C compiler: each fails in its own way
        reason = f"Triton cannot start ({type(error).__name__}: {error})"
        warnings.warn(
            f"{reason}. oddconv uses slower, plain PyTorch instead; install triton, a C compiler and Python's headers",
            RuntimeWarning,
            stacklevel=1,
        )
        return reason
    return None


def _start_triton() -> None:
    """Triton builds its launcher with the C compiler when its driver is first used."""
    from triton.runtime import driver

    driver.active.get_current_target()
