"""What the dense functions do on the way into a kernel and out of it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oddconv.dispatch.plan import run
from oddconv.dispatch.registry import Key
from oddconv.ops.checks import ITEMSIZE, Array, Ints, expect_shape, float_dtype, integers, wanted
from oddconv.ops.memory import check_fits


def optional(operand: ArrayLike | None) -> Array | None:
    return None if operand is None else np.asarray(operand)


def hashable(name: str, value: Ints) -> Ints:
    """An argument in a form under which its validated problem can be remembered."""
    return value if type(value) is int else integers(name, value)


def forward(key: Key, problem: Any, operands: dict[str, Any], kernel: str | None = None) -> Array:
    check_fits("the output", problem.out_shape, ITEMSIZE[problem.dtype])
    out: Array = run(key, problem, kernel=kernel, **operands)
    return out


def backward(
    key: Key,
    problem: Any,
    grad: ArrayLike,
    operands: dict[str, Any],
    wrt: str | Iterable[str] | None,
    kernel: str | None = None,
) -> dict[str, Array]:
    """The wanted gradients, each in the dtype of its operand."""
    grad = np.asarray(grad)
    float_dtype(x=operands["x"], grad=grad)
    expect_shape("grad", grad.shape, problem.out_shape, "that of the result")
    inputs = {name: operand for name, operand in operands.items() if name != "bias"}
    grads = run(key, problem, kernel=kernel, grad=grad, wrt=wanted(wrt, operands), **inputs)
    return {name: value.astype(operands[name].dtype, copy=False) for name, value in grads.items()}
