"""The life of a chosen kernel: prepare once, run many times, plan again on a change, release."""

import functools
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, Self

from oddconv.dispatch import registry
from oddconv.dispatch.explain import report
from oddconv.dispatch.kernel import Constants, Kernel, Problem
from oddconv.dispatch.options import current
from oddconv.dispatch.registry import Choice, Key

_SLOW_WORK = 10**8
_warned: set[str] = set()


class _Prepared:
    """A kernel's state. It is released once no plan holds it and no run is using it."""

    def __init__(self, choice: Choice, constants: Constants, stamp: object) -> None:
        self.choice, self.stamp = choice, stamp
        self.state = choice.kernel.prepare(choice.problem, constants)
        if type(choice.kernel).release is not Kernel.release:
            weakref.finalize(self, choice.kernel.release, self.state)


class Plan:
    """Runs one operator repeatedly. Threads may share a plan.

    `constants` are operands that the caller promises never to write to, so that a kernel may pack them.
    `kernel` asks for one by name instead of the best.
    """

    def __init__(self, key: Key, constants: Mapping[str, Any] | None = None, kernel: str | None = None) -> None:
        self._key, self._constants, self._name = key, Constants(constants or {}), kernel
        self._prepared: _Prepared | None = None

    @property
    def choice(self) -> Choice | None:
        """The choice behind the latest run."""
        return None if self._prepared is None else self._prepared.choice

    def run(self, problem: Problem, /, **operands: Any) -> Any:
        prepared = self._prepared
        if prepared is None or prepared.stamp != _stamp(problem):
            choice = _choose(self._key, problem, self._name)
            prepared = self._prepared = _Prepared(choice, self._constants, _stamp(problem))
        report(prepared.choice)
        return prepared.choice.kernel.run(problem, prepared.state, **self._constants, **operands)

    def release(self) -> None:
        self._prepared, self._constants = None, Constants(self._constants)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


def run(key: Key, problem: Problem, /, *, kernel: str | None = None, **operands: Any) -> Any:
    """Choose a kernel, prepare it, run it once and release it."""
    choice = _choose(key, problem, kernel)
    state = choice.kernel.prepare(problem, Constants())
    try:
        result = choice.kernel.run(problem, state, **operands)
    finally:
        choice.kernel.release(state)
    report(choice)  # only now, since a GPU kernel that fails to compile gives way to another
    return result


def _choose(key: Key, problem: Problem, name: str | None) -> Choice:
    """A GPU kernel's score also depends on the current device, so only choices on the CPU are remembered."""
    choose = _remembered if key.device == "cpu" else _remembered.__wrapped__
    return choose(key, problem, name, registry.revision, current().use_stride_kernel)


@functools.lru_cache(256)
def _remembered(key: Key, problem: Problem, name: str | None, *circumstances: object) -> Choice:
    choice = registry.choose(key, problem, name)
    if name is None:
        _warn_if_slow(choice)
    return choice


def _stamp(problem: Problem) -> object:
    """Everything that a choice depends on."""
    return problem, registry.revision, current().use_stride_kernel


def _warn_if_slow(choice: Choice) -> None:
    op = choice.key.op
    if choice.kernel.name == "reference" and choice.problem.work > _SLOW_WORK and op not in _warned:
        _warned.add(op)
        warnings.warn(f"a large problem runs on the slow reference kernel:\n{choice}", RuntimeWarning, 2)
