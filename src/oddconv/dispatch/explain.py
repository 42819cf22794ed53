"""Recording which kernel the dispatcher chooses for each call, and why."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from oddconv.dispatch.registry import Choice


class Explanation(list[Choice]):
    """One choice for each kernel that ran, in order. Prints as a table."""

    finished = False  # a backward pass may still hold it after that, and must add nothing

    def __str__(self) -> str:
        return "\n".join(map(str, self))

    __repr__ = __str__


_watchers: ContextVar[tuple[Explanation, ...]] = ContextVar("oddconv_watchers", default=())
watchers = _watchers.get


@contextmanager
def recording() -> Iterator[Explanation]:
    """Collect the choice behind every kernel that runs in a `with` block."""
    choices = Explanation()
    try:
        with watching([choices]):
            yield choices
    finally:
        choices.finished = True


@contextmanager
def watching(others: Iterable[Explanation]) -> Iterator[None]:
    """In a `with` block, also report to those of `others` that are not finished, and to none twice."""
    own = _watchers.get()
    added = [other for other in others if not other.finished and not any(other is watcher for watcher in own)]
    token = _watchers.set((*own, *added))
    try:
        yield
    finally:
        _watchers.reset(token)


def report(choice: Choice) -> None:
    for watcher in _watchers.get():
        watcher.append(choice)


def explain(function: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Call `function`, and tell for each operator that it ran every candidate's score or why it declined.

    The result is a list with one choice for each kernel that ran. It prints as a table, with a star at the winner.

    >>> import numpy as np
    >>> import oddconv
    >>> x = np.ones((1, 4, 3, 3), "float32")
    >>> weight = np.ones((4, 1, 2, 2), "float32")
    >>> oddconv.explain(oddconv.depthwise_conv_transpose2d, x, weight, stride=2)[0].kernel.name
    'phased'
    """
    with recording() as choices:
        function(*args, **kwargs)
    return choices
