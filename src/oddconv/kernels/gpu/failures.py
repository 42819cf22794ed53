"""Layers whose Triton kernels could not be built, or gave a wrong result. From then on they run on the fallback."""

import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from oddconv.dispatch.kernel import Withdrawn

# The driver's words for a binary that it will never run. Any other error of the driver is a passing one, such as a
# lack of memory, or a fault of some earlier kernel.
_REJECTED_BINARY = (
    "device kernel image is invalid",
    "no kernel image is available",
    "invalid kernel file",
    "invalid device function",
    "ptx jit",
    "unsupported toolchain",
    "too many resources requested",
)


class KernelFailure(Withdrawn):
    """Why a layer leaves Triton. Of the failures with an equal `cause` on a device, only the first warns."""

    cause: Hashable
    advice: str


class NotBuilt(KernelFailure):
    """Triton could not compile a kernel, or the card cannot hold it."""

    def __init__(self, kernel: str, error: Exception) -> None:
        while isinstance(error.__cause__, Exception):  # the compiler wraps its error once for each call it was in
            error = error.__cause__
        last_line = str(error).strip().rpartition("\n")[2]  # an excerpt of our source comes before it
        super().__init__(f"Triton cannot build {kernel} for this GPU ({type(error).__name__}: {last_line})")
        self.cause = type(error).__name__
        self.advice = "oddconv.explain shows for which layers"


class WrongResult(KernelFailure):
    """Some compiled kernels do not give the fallback's result. `report` has the lines for a bug report."""

    def __init__(self, kernels: Sequence[str], card: str, difference: str, report: Sequence[str]) -> None:
        super().__init__(f"Triton's {' or '.join(kernels)} gives a wrong result on {card} ({difference})")
        self.cause = tuple(kernels)
        self.advice = "\n  ".join(["no wrong result was used. Please report this, with:", *report])


class Verdict(NamedTuple):
    """What is kept of a failure. The exception itself would keep the call's tensors alive."""

    reason: str
    wrong: bool  # the kernels were built, and gave a wrong result


_verdicts: dict[Hashable, Verdict] = {}
_warned: set[tuple[torch.device, Hashable]] = set()


def is_driver_error(error: Exception) -> bool:
    """Whether the driver refused a launch for a reason that has nothing to do with the kernel's code."""
    text = str(error).lower()
    return text.startswith("triton error [") and not any(words in text for words in _REJECTED_BINARY)


def warn_of_fallback(reason: str, remedy: str) -> None:
    warnings.warn(f"{reason}. oddconv uses slower, plain PyTorch instead; {remedy}", RuntimeWarning, stacklevel=1)


def record(device: torch.device, op: str, spec: Hashable, failure: KernelFailure) -> None:
    """Keep a layer off Triton, at every size."""
    _verdicts[device, op, spec] = Verdict(str(failure), isinstance(failure, WrongResult))
    if (device, failure.cause) not in _warned:
        _warned.add((device, failure.cause))
        warn_of_fallback(str(failure), failure.advice)


def verdict(device: torch.device, op: str, spec: Hashable) -> Verdict | None:
    """Why this layer failed before, at whatever size."""
    return _verdicts.get((device, op, spec))
