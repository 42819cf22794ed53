"""Layers whose Triton kernels could not be compiled or loaded. From then on they run on the fallback."""

import dataclasses
import warnings
from collections.abc import Hashable
from typing import Any

import torch

_SIZES = ("batch", "size", "out_size", "rows", "out_rows")  # the fields of a problem that no kernel is compiled for

_reasons: dict[Hashable, str] = {}
_warned: set[tuple[torch.device, type]] = set()


class KernelFailure(Exception):
    """Triton could not compile a kernel, or the card cannot hold it."""

    def __init__(self, kernel: str, error: Exception) -> None:
        while isinstance(error.__cause__, Exception):  # the compiler wraps its error once for each call it was in
            error = error.__cause__
        last_line = str(error).strip().rpartition("\n")[2]  # an excerpt of our source comes before it
        super().__init__(f"Triton cannot build {kernel} for this GPU ({type(error).__name__}: {last_line})")
        self.kind = type(error)


def warn_of_fallback(reason: str, remedy: str) -> None:
    warnings.warn(f"{reason}. oddconv uses slower, plain PyTorch instead; {remedy}", RuntimeWarning, stacklevel=1)


def record(device: torch.device, op: str, problem: Any, failure: KernelFailure) -> None:
    """One cause often stops many layers, so only the first of each kind warns."""
    _reasons[_layer(device, op, problem)] = str(failure)
    if (device, failure.kind) not in _warned:
        _warned.add((device, failure.kind))
        warn_of_fallback(str(failure), "oddconv.explain shows for which layers")


def reason(device: torch.device, op: str, problem: Any) -> str | None:
    """Why this layer failed before, at whatever size."""
    return _reasons.get(_layer(device, op, problem)) if _reasons else None


def _layer(device: torch.device, op: str, problem: Any) -> Hashable:
    static = tuple(getattr(problem, field.name) for field in dataclasses.fields(problem) if field.name not in _SIZES)
    return device, op, static
