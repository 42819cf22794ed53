"""Registering a function as the kernel of rows of the signature table."""

from collections.abc import Callable
from typing import Any, TypeVar

from oddconv.dispatch.kernel import Builtin, Declined, Score
from oddconv.dispatch.registry import register_kernel
from oddconv.ops.signatures import TABLE

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LAYOUTS = {row.kernel: row.layout for row in TABLE}


class FunctionKernel(Builtin):
    name = "numpy"

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def score_spec(self, spec: Any, target: None) -> float | Declined:
        return Score.FALLBACK

    def run(self, problem: Any, state: None, /, **operands: Any) -> Any:
        return self._function(problem, **operands)


def serves(*ops: str, kind: type[FunctionKernel] = FunctionKernel) -> Callable[[_Function], _Function]:
    """Register the decorated function for each of these kernel names."""

    def register(function: _Function) -> _Function:
        for op in ops:
            register_kernel(op, kind(function), layout=_LAYOUTS[op])
        return function

    return register
