"""Carrying a change of this process over to the workers that `multiprocessing` spawns. Forked ones inherit it."""

import multiprocessing.spawn
from collections.abc import Callable

from oddconv.compat.changes import Changes


class _CalledWhenUnpickled:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return self._function, ()


def call_in_workers(function: Callable[[], None], changes: Changes) -> None:
    """Add a call of `function` to the data that a spawned process unpickles before it imports the client's script."""
    original = multiprocessing.spawn.get_preparation_data
    call = {f"{function.__module__}.{function.__name__}": _CalledWhenUnpickled(function)}
    changes.set(multiprocessing.spawn, "get_preparation_data", lambda name: {**original(name), **call})
