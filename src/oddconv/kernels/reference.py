"""Each definition's float64 reference, as the kernel of last resort."""

import threading
from collections.abc import Hashable

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.memory import empty_image
from oddconv.dispatch.kernel import Builtin, Score
from oddconv.dispatch.registry import register_kernel
from oddconv.ops.indices import Indices, bare
from oddconv.ops.operator import Operator, Problem

_registered: set[Operator] = set()
_lock = threading.Lock()


class _Reference(Builtin):
    name = "reference"

    def __init__(self, operator: Operator) -> None:
        self._operator = operator

    def score_spec(self, spec: Hashable, target: None) -> float:
        return Score.REFERENCE

    def run(
        self, problem: Problem, state: None, /, wrt: frozenset[str] = frozenset(), **operands: Array | Indices | None
    ) -> Array | tuple[Array, ...] | dict[str, Array]:
        operator = self._operator
        result = operator.reference(problem, **{name: _widened(bare(x)) for name, x in operands.items()})
        if operator.forward is not None:
            first = operator.operands[0].name
            return {name: _stored(problem, result[name]) if name == first else result[name] for name in wrt}
        if len(operator.outputs) == 1:
            return _stored(problem, result) if result.dtype.kind == "f" else result
        return tuple(_stored(problem, part) if part.dtype.kind == "f" else part for part in result)


def _widened(operand: Array | None) -> Array | None:
    return operand.astype(np.float64) if operand is not None and operand.dtype.kind == "f" else operand


def _stored(problem: Problem, values: Array) -> Array:
    out = empty_image(values.shape, problem.dtype, getattr(problem, "channels_last", False))
    out[...] = values
    return out


def register(operator: Operator) -> None:
    """Register an operator's reference kernel, once.

    Threads may make an operator's first call together.
    """
    with _lock:
        if operator not in _registered:
            register_kernel(operator.name, _Reference(operator), layout=operator.layout)
            _registered.add(operator)
