"""Helpers of the NumPy interface: converting arguments, and calling an operator or its gradient."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, Attribute, AttributeValues, Ints, hashable, wanted
from oddconv.dispatch.caller import Caller
from oddconv.ops.indices import Indices, bare
from oddconv.ops.operator import Operator, Role

Arrays: TypeAlias = dict[str, Array | Indices | None]  # a call's operands by name; None is one that is left out


def arrays(**operands: ArrayLike | None) -> Arrays:
    return {name: None if operand is None else np.asarray(operand) for name, operand in operands.items()}


def real(name: str, operand: ArrayLike) -> Array:
    array = np.asarray(operand)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    return array


def real_floats(**operands: ArrayLike) -> dict[str, Array]:
    """In one dtype. Integers count as float64, and float16 as float32, since areas and squares outgrow it."""
    arrays = {name: real(name, x) for name, x in operands.items()}
    dtype = np.result_type(np.float32, *(x.dtype if x.dtype.kind == "f" else np.float64 for x in arrays.values()))
    return {name: x.astype(dtype, copy=False) for name, x in arrays.items()}


def window(**attributes: Ints) -> dict[str, Attribute]:
    return {name: hashable(name, value) for name, value in attributes.items()}


class Differentiable:
    """An operator with one output, and its gradient, on arrays."""

    def __init__(self, operator: Operator) -> None:
        self._forward = Caller(operator)
        self._backward = Caller[dict[str, Array]](operator.gradient)
        self._inputs = operator.named(Role.DIFFERENTIABLE, Role.ADDEND)

    def __call__(self, operands: Arrays, attributes: AttributeValues) -> Array:
        return self._forward(operands, attributes)

    def backward(
        self, grad: ArrayLike, operands: Arrays, attributes: AttributeValues, wrt: str | Iterable[str] | None
    ) -> dict[str, Array]:
        """The wanted gradients, each in the dtype of its operand."""
        names = wanted(wrt, {name: operands.get(name) for name in self._inputs})
        grads = self._backward({**operands, "grad": np.asarray(grad)}, attributes, names)
        return {name: value.astype(bare(operands[name]).dtype, copy=False) for name, value in grads.items()}
