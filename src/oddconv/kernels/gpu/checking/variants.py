"""Which variants of the Triton kernels have been launched, and which of them are known to be right.

A variant is one compiled form of a kernel. Its verdict is kept in the cache folder, under a name that covers the card's
model, Triton's version, the compiled code and our own source.
"""

import functools
import hashlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from oddconv.kernels import disk

_RIGHT = b"right"


class Variant(NamedTuple):
    """Launches of equal variants run the same compiled code."""

    kernel: str
    arguments: str  # the constants, and the pointers' dtypes and alignment
    card: str


class NotCompiled(Exception):
    """A sample needs a variant that no real call has launched."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.unchecked: dict[str, Variant] = {}  # launched by the current call, by the name of their verdict
        self.sampling = False


this_thread = _Thread()
_launched: set[Variant] = set()
_trusted: set[str] = set()


def allow(variant: Variant) -> None:
    """Raise if launching the variant would compile it only for a sample."""
    if this_thread.sampling and variant not in _launched:
        raise NotCompiled(variant.kernel)


def note_launch(variant: Variant, compiler: str) -> bool:
    """Whether the variant is trusted. If not, the current call must be checked.

    `compiler` identifies the compiled code: Triton's version, and its hash of the code where there is one.
    """
    _launched.add(variant)
    name = _digest(repr(variant), compiler, _sources())
    if is_trusted(name):
        return True
    this_thread.unchecked[name] = variant
    return False


def take_unchecked() -> dict[str, Variant]:
    """The variants with no verdict that this thread has launched since it last asked."""
    unchecked = this_thread.unchecked
    this_thread.unchecked = {}
    return unchecked


@contextmanager
def sampling() -> Iterator[dict[str, Variant]]:
    """Inside, nothing may be compiled. On leaving, the dictionary gets the unchecked variants that were launched."""
    launched: dict[str, Variant] = {}
    this_thread.sampling = True
    try:
        yield launched
    finally:
        this_thread.sampling = False
        launched.update(take_unchecked())


def is_trusted(name: str) -> bool:
    if name not in _trusted and disk.read(f"verdict_{name}") == _RIGHT:
        _trusted.add(name)
    return name in _trusted


def trust(names: Iterable[str]) -> None:
    for name in names:
        _trusted.add(name)
        disk.write(f"verdict_{name}", _RIGHT)


def blame(names: Iterable[str], difference: str) -> None:
    """Record that these variants together gave a wrong result. Any one of them may still prove right elsewhere."""
    disk.write(_blame_file(names), difference.encode())


def blamed(names: Iterable[str]) -> str | None:
    """The difference that `blame` recorded for these variants, in this process or another."""
    difference = disk.read(_blame_file(names))
    return None if difference is None else difference.decode()


def _blame_file(names: Iterable[str]) -> str:
    return f"mismatch_{_digest(*sorted(names))}"


def _digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _sources() -> str:
    """The code around a launch is checked with it, and the interpreter has no hash of its own."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
