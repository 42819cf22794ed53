"""Helpers of the NumPy interface: converting arguments, and calling an operator or its gradient."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, Ints, hashable, wanted
from oddconv.dispatch.caller import Caller
from oddconv.ops.operator import Operator, Role


def arrays(**operands: ArrayLike | None) -> dict[str, Any]:
    return {name: None if operand is None else np.asarray(operand) for name, operand in operands.items()}


def window(**attributes: Ints) -> dict[str, Any]:
    return {name: hashable(name, value) for name, value in attributes.items()}


class Differentiable:
    """An operator with one output, and its gradient, on arrays."""

    def __init__(self, operator: Operator) -> None:
        self._forward = Caller(operator)
        self._backward = Caller(operator.gradient)
        self._inputs = operator.named(Role.DIFFERENTIABLE, Role.ADDEND)

    def __call__(self, operands: dict[str, Any], attributes: Mapping[str, Any]) -> Array:
        out: Array = self._forward(operands, attributes)
        return out

    def backward(
        self, grad: ArrayLike, operands: dict[str, Any], attributes: Mapping[str, Any], wrt: str | Iterable[str] | None
    ) -> dict[str, Array]:
        """The wanted gradients, each in the dtype of its operand."""
        names = wanted(wrt, {name: operands.get(name) for name in self._inputs})
        grads = self._backward({**operands, "grad": np.asarray(grad)}, attributes, names)
        return {name: value.astype(operands[name].dtype, copy=False) for name, value in grads.items()}
