"""Running the kernel behind a row of the signature table."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from oddconv.dispatch.kernel import Problem
from oddconv.dispatch.plan import run
from oddconv.dispatch.registry import Key
from oddconv.ops.signatures import Signature

_request: ContextVar[tuple[Signature, str | None] | None] = ContextVar("oddconv_request", default=None)


@contextmanager
def requesting(row: Signature, kernel: str | None) -> Iterator[None]:
    """In a `with` block, give one row to the kernel of that name. Other rows still get their best."""
    token = _request.set((row, kernel))
    try:
        yield
    finally:
        _request.reset(token)


def requested(row: Signature) -> str | None:
    request = _request.get()
    return request[1] if request is not None and request[0] is row else None


def launch(row: Signature, problem: Problem, /, **operands: Any) -> Any:
    return run(Key(row.kernel, "cpu", row.layout), problem, kernel=requested(row), **operands)
