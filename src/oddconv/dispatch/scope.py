"""A snapshot of the active `options` and `explain` blocks, so that work on another thread can run under them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from oddconv.dispatch.explain import Explanation, watchers, watching
from oddconv.dispatch.options import DEFAULTS, Options, current, falling_back_on


class Scope(NamedTuple):
    options: Options
    watchers: tuple[Explanation, ...]


def here() -> Scope | None:
    """This thread's scope. It is None outside every `options` and `explain`, which spares most calls all work."""
    settings = current()
    watched_by = watchers()
    return Scope(settings, watched_by) if watched_by or settings is not DEFAULTS else None


@contextmanager
def resumed(scope: Scope) -> Iterator[None]:
    """Run a `with` block as if `scope` lay around this thread's own, whose options therefore win."""
    with falling_back_on(scope.options), watching(scope.watchers):
        yield
