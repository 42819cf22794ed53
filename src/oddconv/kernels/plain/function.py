"""Registering a function as the kernel of rows of the signature table."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from oddconv.dispatch.kernel import Builtin, Declined, Score
from oddconv.dispatch.registry import register_kernel
from oddconv.ops.operator import Problem
from oddconv.ops.signatures import TABLE

_Function = TypeVar("_Function", bound=Callable[..., object])
_LAYOUTS = {row.kernel: row.layout for row in TABLE}


class FunctionKernel(Builtin):
    name = "numpy"

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def score_spec(self, spec: Hashable, target: None) -> float | Declined:
        return Score.FALLBACK

    def run(self, problem: Problem, state: None, /, **operands: object) -> object:
        return self._function(problem, **operands)


def serves(*ops: str, kind: type[FunctionKernel] = FunctionKernel) -> Callable[[_Function], _Function]:
    """Register the decorated function for each of these kernel names."""

    def register(function: _Function) -> _Function:
        for op in ops:
            register_kernel(op, kind(function), layout=_LAYOUTS[op])
        return function

    return register
