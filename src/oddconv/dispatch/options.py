"""Settings that hold for a block of code, in the thread or task that enters it."""

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from oddconv.base import cgroups
from oddconv.base.checks import integers

MAX_THREADS = 1024


class Options(NamedTuple):
    threads: int | None = None
    affinity: tuple[int, ...] | None = None
    use_stride_kernel: bool = True
    requested: tuple[str, str] | None = None  # an operator, and the kernel that it gets instead of the best


class Team(NamedTuple):
    """The threads that a CPU kernel may use."""

    size: int
    lent: bool  # whether they are the calling framework's own
    affinity: tuple[int, ...] | None


DEFAULTS = Options()
_current: ContextVar[Options] = ContextVar("oddconv_options", default=DEFAULTS)
current = _current.get


@contextmanager
def options(
    *,
    threads: int | None = None,
    affinity: Iterable[int] | None = None,
    use_stride_kernel: bool | None = None,
) -> Iterator[None]:
    """Set options for a `with` block. Those left out keep their values.

    `threads` is the number of CPU threads, and `affinity` the processors that they may use. With
    `use_stride_kernel=False`, views are copies.

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.arange(6)
    >>> with oddconv.options(threads=1, use_stride_kernel=False):
    ...     np.shares_memory(x, oddconv.view_shape(x, (2, 3)))
    False
    """
    settings = current()
    if threads is not None:
        settings = settings._replace(threads=_checked_threads("threads", threads))
    if affinity is not None:
        settings = settings._replace(affinity=_checked_affinity(affinity))
    if use_stride_kernel is not None:
        settings = settings._replace(use_stride_kernel=bool(use_stride_kernel))
    with _in_force(settings):
        yield


def requesting(op: str, kernel: str | None) -> AbstractContextManager[None]:
    """In a `with` block, give one operator to the kernel of that name. The others still get their best."""
    return _in_force(current()._replace(requested=None if kernel is None else (op, kernel)))


def falling_back_on(outer: Options) -> AbstractContextManager[None]:
    """In a `with` block, the options that are still at their defaults take their values from `outer`."""
    fields = zip(current(), DEFAULTS, outer, strict=True)
    return _in_force(Options._make(theirs if own == default else own for own, default, theirs in fields))


@contextmanager
def _in_force(settings: Options) -> Iterator[None]:
    token = _current.set(settings)
    try:
        yield
    finally:
        _current.reset(token)


def team(host_threads: int | None) -> Team:
    """The threads for a call from a framework whose OpenMP team has `host_threads`, or None if it has none."""
    size = thread_count(host_threads)
    return Team(size, size <= (host_threads or 0), current().affinity)


def thread_count(host_threads: int | None = None) -> int:
    """How many CPU threads a kernel may use.

    It is the first that is set of: the options `threads` and `affinity`, ODDCONV_THREADS, the framework's count, and
    the number of processors. Only the last is cut to the container's quota, since the others are somebody's choice.
    """
    settings = current()
    if count := settings.threads or len(settings.affinity or ()):
        return count
    if text := os.environ.get("ODDCONV_THREADS"):
        return _checked_threads("ODDCONV_THREADS", int(text) if text.strip().isdecimal() else text)
    if host_threads:
        return host_threads
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(usable, container_quota())


@functools.cache
def container_quota() -> int:
    """The processors' worth of time that this process may use; MAX_THREADS if nothing limits it."""
    return min([MAX_THREADS, *cgroups.processor_limits()])


def _checked_threads(name: str, value: object) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= value.__index__() <= MAX_THREADS:
        raise ValueError(f"{name} must be an integer from 1 to {MAX_THREADS}, got {value!r}")
    return int(value.__index__())


def _checked_affinity(affinity: Iterable[int]) -> tuple[int, ...]:
    processors = tuple(dict.fromkeys(integers("affinity", affinity)))
    if not hasattr(os, "sched_setaffinity"):
        raise ValueError(f"affinity {list(processors)} cannot be set on this operating system; leave it out")
    allowed = os.sched_getaffinity(0)
    if not processors or not allowed.issuperset(processors):
        raise ValueError(f"affinity must list some of the processors {sorted(allowed)}, got {list(processors)}")
    return processors
