"""Kernels by (operator, device, layout), and the choice among them.

Devices are "cpu", whose operands are NumPy arrays, and "gpu", whose operands are PyTorch tensors.
"""

import importlib
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from oddconv.dispatch.kernel import Declined, Kernel, Problem

DEVICES = ("cpu", "gpu")
LAYOUTS = ("dense", "strided", "coo", "csr")


class Key(NamedTuple):
    op: str
    device: str = "cpu"
    layout: str = "dense"


class Entry(NamedTuple):
    kernel: Kernel
    dtypes: frozenset[str] | None


class Candidate(NamedTuple):
    """A kernel's score for a problem, or the reason why it declined."""

    name: str
    score: float | None
    reason: str | None


@dataclass(frozen=True)
class Choice:
    """The kernel that gets a problem, and what every candidate said."""

    key: Key
    problem: Problem
    kernel: Kernel
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        lines = [f"{self.key.op} ({self.key.device}, {self.key.layout}, {self.problem.dtype})"]
        for name, score, reason in self.candidates:
            verdict = f"declined: {reason}" if score is None else f"score {score:g}"
            lines.append(f"  {'*' if name == self.kernel.name else ' '} {name}: {verdict}")
        return "\n".join(lines)


_entries: dict[Key, dict[str, Entry]] = {}  # the inner dicts are replaced, never changed
_deferred: dict[tuple[str, str], list[str]] = {}
_loaded: set[tuple[str, str]] = set()
_lock = threading.Lock()
revision = 0  # grows with every change, so that plans know when to choose again


def register_kernel(
    op: str,
    kernel: Kernel,
    *,
    device: str = "cpu",
    layout: str = "dense",
    dtypes: Iterable[str] | None = None,
) -> None:
    """Offer `kernel` for the operator `op`. `dtypes` names those it accepts; None is all of them."""
    global revision
    if not isinstance(kernel, Kernel) or not isinstance(getattr(kernel, "name", None), str):
        raise TypeError(f"kernel must be an instance of an oddconv.Kernel subclass with a name, got {kernel!r}")
    if device not in DEVICES or layout not in LAYOUTS:
        raise ValueError(f"device must be in {DEVICES} and layout in {LAYOUTS}, got {device!r} and {layout!r}")
    if not type(kernel).__module__.startswith("oddconv."):
        _load(op, device)  # so that a clash with a built-in name is reported here
    key = Key(op, device, layout)
    accepted = None if dtypes is None else frozenset([dtypes] if isinstance(dtypes, str) else dtypes)
    with _lock:
        if kernel.name in _entries.get(key, {}):
            raise ValueError(f"{op} already has a kernel named {kernel.name!r}; unregister it or rename yours")
        _entries[key] = {**_entries.get(key, {}), kernel.name: Entry(kernel, accepted)}
        revision += 1


def unregister_kernel(op: str, name: str, *, device: str = "cpu", layout: str = "dense") -> Kernel:
    """Withdraw the kernel called `name`, and return it."""
    global revision
    key = Key(op, device, layout)
    _load(op, device)
    with _lock:
        remaining = dict(_entries.get(key, {}))
        if name not in remaining:
            raise ValueError(f"{op} ({device}, {layout}) has no kernel named {name!r}, only {list(remaining)}")
        kernel = remaining.pop(name).kernel
        _entries[key] = remaining
        revision += 1
    return kernel


def defer(op: str, device: str, *modules: str) -> None:
    """Import `modules`, which register kernels, when `op` is first wanted on `device`."""
    _deferred.setdefault((op, device), []).extend(modules)
    _loaded.discard((op, device))


def _load(op: str, device: str) -> None:
    if (op, device) not in _loaded:
        for module in _deferred.get((op, device), ()):
            importlib.import_module(module)
        _loaded.add((op, device))


def registered(device: str = "cpu") -> dict[Key, dict[str, Entry]]:
    """Every kernel of a device, by name."""
    for op, where in list(_deferred):
        if where == device:
            _load(op, device)
    return {key: dict(entries) for key, entries in _entries.items() if key.device == device and entries}


def choose(key: Key, problem: Problem, name: str | None = None) -> Choice:
    """The best kernel for a problem, or the one called `name`. On a tie, the later registration wins."""
    _load(key.op, key.device)
    entries = _entries.get(key, {})
    if name is not None and name not in entries:
        raise ValueError(f"kernel {name!r} is not registered for {key.op}; choose from {list(entries)}")
    candidates = tuple(_ask(entry, problem) for entry in reversed(entries.values()))
    asked = [candidate for candidate in candidates if name in (None, candidate.name)]
    scores = {candidate.name: candidate.score for candidate in asked if candidate.score is not None}
    if not scores:
        reasons = "; ".join(f"{candidate.name} declined: {candidate.reason}" for candidate in asked)
        raise ValueError(f"no kernel can run {key.op} ({key.device}, {key.layout}): {reasons or 'none exists'}")
    return Choice(key, problem, entries[max(scores, key=scores.__getitem__)].kernel, candidates)


def _ask(entry: Entry, problem: Problem) -> Candidate:
    name = entry.kernel.name
    if entry.dtypes is not None and problem.dtype not in entry.dtypes:
        return Candidate(name, None, f"takes {', '.join(sorted(entry.dtypes))}, not {problem.dtype}")
    answer = entry.kernel.score(problem)
    if isinstance(answer, Declined):
        return Candidate(name, None, answer.reason)
    return Candidate(name, float(answer), None)
