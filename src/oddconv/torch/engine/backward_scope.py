"""Carrying the `options` and `explain` blocks around `backward()` over to autograd's threads.

Autograd runs a GPU's nodes on a thread of its own, which has none of the caller's context variables. Our autograd
functions keep their forward pass's scope. This reaches what has no such function of ours around it: a checkpoint's
second forward pass, and another library's function that calls our kernels.
"""

from collections.abc import Callable
from typing import TypeVar

from oddconv.dispatch import scope
from oddconv.torch.engine import private

T = TypeVar("T")


def inheriting(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, run in the scope of the caller of `backward()` if there is one."""

    def inherit(*args: object) -> T:
        context = private.backward_context()
        theirs = None if context is None else context.copy().run(scope.here)  # two threads cannot enter one context
        if theirs is None:
            return function(*args)
        with scope.resumed(theirs):
            return function(*args)

    return inherit
