"""Kernels by (operator, device, layout), and the choice among them.

Devices are "cpu", whose operands are NumPy arrays, and "gpu", whose operands are PyTorch tensors.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from oddconv.dispatch.kernel import Builtin, Declined, Kernel
from oddconv.dispatch.options import current
from oddconv.ops.operator import Problem

T = TypeVar("T")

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


class Choice(NamedTuple):
    """The kernel that gets a problem, and what every candidate said."""

    key: Key
    problem: Problem
    kernel: Kernel
    candidates: tuple[Candidate, ...]
    by_spec: bool  # whether it holds for all sizes, as it does unless a user's kernel was asked

    def __str__(self) -> str:
        lines = [f"{self.key.op} ({self.key.device}, {self.key.layout}, {self.problem.dtype})"]
        for name, score, reason in self.candidates:
            verdict = f"declined: {reason}" if score is None else f"score {score:g}"
            lines.append(f"  {'*' if name == self.kernel.name else ' '} {name}: {verdict}")
        return "\n".join(lines)


_entries: dict[Key, dict[str, Entry]] = {}  # the inner dicts are replaced, never changed
_loaded: set[tuple[str, str]] = set()
_lock = threading.Lock()
loaders: list[Callable[[str, str], None]] = []  # each registers the built-in kernels of an operator on a device

_CACHED = 1024  # entries in each cache
_ON_TRIAL = 32  # of those, the most whose key has come only once


class Cache(dict[Hashable, T]):
    """A bounded cache of values that depend on the choice of kernels. Read it as a dict; add with `remember`."""

    def __init__(self) -> None:
        self.on_trial: deque[Hashable] = deque()  # the latest new keys, oldest first
        self.dropped: set[int] = set()  # the hashes of keys that have left that list


_caches: weakref.WeakValueDictionary[int, Cache[Any]] = weakref.WeakValueDictionary()


def cache() -> Cache[Any]:
    """A new cache, which `forget` empties."""
    made = Cache[Any]()
    _caches[id(made)] = made
    return made


def remember(kept: Cache[T], key: Hashable, value: T) -> T:
    """Add a value to a cache, and return it.

    A new key is evicted after `_ON_TRIAL` other new ones, and kept if it then comes back. So sizes that never repeat do
    not pile up.
    """
    if len(kept) >= _CACHED:
        kept.clear()
    if key not in kept and hash(key) not in kept.dropped:
        kept.on_trial.append(key)
    kept[key] = value
    if len(kept.on_trial) > _ON_TRIAL:
        oldest = kept.on_trial.popleft()
        kept.pop(oldest, None)
        if len(kept.dropped) >= _CACHED:
            kept.dropped.clear()
        kept.dropped.add(hash(oldest))
    return value


def forget() -> None:
    """Empty every cache, since the kernels or what they can run on have changed."""
    for reference in _caches.valuerefs():
        if (kept := reference()) is not None:
            kept.clear()


_choices: Cache[Choice] = cache()


def register_kernel(
    op: str,
    kernel: Kernel,
    *,
    device: str = "cpu",
    layout: str = "dense",
    dtypes: Iterable[str] | None = None,
) -> None:
    """Add a kernel to an operator's candidates. The best score gets each call, and on a tie the latest kernel.

    Args:
        op: The operator, as `explain` prints it.
        kernel: An instance of a `Kernel` subclass, with a name that is new to this operator.
        device: "cpu" for NumPy arrays, or "gpu" for PyTorch tensors.
        layout: That of the first input: "dense", "strided", "coo" or "csr".
        dtypes: The names of the dtypes that it accepts; None is all of them.

    >>> import oddconv
    >>> class Clip(oddconv.Kernel):
    ...     name = "clip"
    ...
    ...     def run(self, problem, state, features):
    ...         return features.clip(min=0)
    >>> oddconv.register_kernel("relu_coo", Clip(), layout="coo")
    >>> oddconv.explain(oddconv.sparse.relu, oddconv.sparse.from_dense([-1.0, 2.0]))[0].kernel.name
    'clip'
    >>> _ = oddconv.unregister_kernel("relu_coo", "clip", layout="coo")
    """
    if not isinstance(kernel, Kernel) or not isinstance(getattr(kernel, "name", None), str):
        raise TypeError(f"kernel must be an instance of an oddconv.Kernel subclass with a name, got {kernel!r}")
    if device not in DEVICES or layout not in LAYOUTS:
        raise ValueError(f"device must be in {DEVICES} and layout in {LAYOUTS}, got {device!r} and {layout!r}")
    if not isinstance(kernel, Builtin):
        _load(op, device)  # so that a clash with a built-in name is reported here
    key = Key(op, device, layout)
    accepted = None if dtypes is None else frozenset([dtypes] if isinstance(dtypes, str) else dtypes)
    with _lock:
        if kernel.name in _entries.get(key, {}):
            raise ValueError(f"{op} already has a kernel named {kernel.name!r}; unregister it or rename yours")
        _entries[key] = {**_entries.get(key, {}), kernel.name: Entry(kernel, accepted)}
    if (op, device) in _loaded:
        forget()


def unregister_kernel(op: str, name: str, *, device: str = "cpu", layout: str = "dense") -> Kernel:
    """Remove the kernel called `name` from an operator's candidates, and return it. It undoes `register_kernel`.

    >>> import oddconv
    >>> class Clip(oddconv.Kernel):
    ...     name = "clip"
    ...
    ...     def run(self, problem, state, features):
    ...         return features.clip(min=0)
    >>> oddconv.register_kernel("relu_coo", Clip(), layout="coo")
    >>> oddconv.unregister_kernel("relu_coo", "clip", layout="coo").name
    'clip'
    """
    key = Key(op, device, layout)
    _load(op, device)
    with _lock:
        remaining = dict(_entries.get(key, {}))
        if name not in remaining:
            raise ValueError(f"{op} ({device}, {layout}) has no kernel named {name!r}, only {list(remaining)}")
        kernel = remaining.pop(name).kernel
        _entries[key] = remaining
    forget()
    return kernel


def _load(op: str, device: str) -> None:
    if (op, device) not in _loaded:
        for loader in loaders:
            loader(op, device)
        _loaded.add((op, device))


def registered(key: Key) -> dict[str, Entry]:
    """An operator's kernels on a device, by name."""
    _load(key.op, key.device)
    return _entries.get(key, {})


def choose(key: Key, problem: Problem, target: Hashable = None) -> Choice:
    """The best kernel for a problem, or the one that was requested. On a tie, the later registration wins."""
    entries = registered(key)
    settings = current()
    by_spec = all(isinstance(entry.kernel, Builtin) for entry in entries.values())
    name = settings.requested[1] if settings.requested and settings.requested[0] == key.op else None
    question = key, problem.spec if by_spec else problem, target, name, settings.use_stride_kernel
    if (choice := _choices.get(question)) is not None:
        return Choice(key, problem, choice.kernel, choice.candidates, by_spec)
    if name is not None and name not in entries:
        raise ValueError(f"kernel {name!r} is not registered for {key.op}; choose from {list(entries)}")
    candidates = tuple(_ask(entry, problem, target) for entry in reversed(entries.values()))
    asked = [candidate for candidate in candidates if name in (None, candidate.name)]
    scores = {candidate.name: candidate.score for candidate in asked if candidate.score is not None}
    if not scores:
        reasons = "; ".join(f"{candidate.name} declined: {candidate.reason}" for candidate in asked)
        raise ValueError(f"no kernel can run {key.op} ({key.device}, {key.layout}): {reasons or 'none exists'}")
    best = entries[max(scores, key=scores.__getitem__)].kernel
    return remember(_choices, question, Choice(key, problem, best, candidates, by_spec))


def _ask(entry: Entry, problem: Problem, target: Hashable) -> Candidate:
    kernel = entry.kernel
    if entry.dtypes is not None and problem.dtype not in entry.dtypes:
        return Candidate(kernel.name, None, f"takes {', '.join(sorted(entry.dtypes))}, not {problem.dtype}")
    answer = kernel.score_spec(problem.spec, target) if isinstance(kernel, Builtin) else kernel.score(problem)
    if isinstance(answer, Declined):
        return Candidate(kernel.name, None, answer.reason)
    return Candidate(kernel.name, float(answer), None)
