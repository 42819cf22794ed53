"""The float64 references, registered as the kernels of last resort."""

from collections.abc import Callable
from typing import Any

import numpy as np

from oddconv.dispatch.kernel import Kernel, Score
from oddconv.dispatch.registry import register_kernel
from oddconv.kernels import keys
from oddconv.ops import aggregate, deform, rulebook, sparse_conv, sparse_pool, transposed
from oddconv.ops.checks import FLOATS, Array
from oddconv.ops.memory import empty_image


class _Reference(Kernel):
    name = "reference"

    def __init__(self, formula: Callable[..., Any]) -> None:
        self._formula = formula

    def score(self, problem: Any) -> float:
        return Score.REFERENCE

    def run(self, problem: Any, state: None, /, wrt: frozenset[str] = frozenset(), **operands: Any) -> Any:
        result = self._formula(problem, **{name: _widened(value) for name, value in operands.items()})
        if isinstance(result, dict):
            return {name: _stored(problem, result[name]) if name in _MAIN else result[name] for name in wrt}
        return _stored(problem, result) if isinstance(result, np.ndarray) else result


_MAIN = ("x", "features")


def _widened(operand: Array | None) -> Array | None:
    return operand.astype(np.float64) if operand is not None and operand.dtype.kind == "f" else operand


def _stored(problem: Any, values: Array) -> Array:
    out = empty_image(values.shape, problem.dtype, getattr(problem, "channels_last", False))
    out[...] = values
    return out


_FORMULAS: dict[keys.Key, Callable[..., Any]] = {
    keys.DEFORM: deform.forward,
    keys.DEFORM_GRAD: deform.backward,
    keys.AGGREGATE: aggregate.forward,
    keys.AGGREGATE_GRAD: aggregate.backward,
    keys.TRANSPOSED: transposed.forward,
    keys.TRANSPOSED_GRAD: transposed.backward,
    keys.SPARSE_CONV: sparse_conv.forward,
    keys.SPARSE_CONV_GRAD: sparse_conv.backward,
    keys.SPARSE_POOL: sparse_pool.forward,
    keys.SPARSE_POOL_GRAD: sparse_pool.backward,
}
for _key, _formula in _FORMULAS.items():
    register_kernel(_key.op, _Reference(_formula), layout=_key.layout, dtypes=FLOATS)
register_kernel(keys.RULEBOOK.op, _Reference(rulebook.build), layout=keys.RULEBOOK.layout)
