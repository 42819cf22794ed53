"""Views that share memory with their input, for every dtype."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from oddconv.base.checks import Array, Ints, expect_shape
from oddconv.kernels.plain.rows import run_row
from oddconv.ops.signatures import signature
from oddconv.ops.tensor import check_sole_input
from oddconv.ops.views import ViewProblem, dtype_view, shape_view, strided_view


def _run(op: str, problem: ViewProblem, **operands: object) -> Array:
    out: Array = run_row(signature(op), problem, **operands)
    return out


def _checked_grad(grad: ArrayLike, problem: ViewProblem, wrt: str | Iterable[str] | None) -> Array:
    check_sole_input(wrt, "x")
    grad = np.asarray(grad)
    expect_shape("grad", grad.shape, problem.out_shape, "that of the view")
    return grad


def view_shape(x: ArrayLike, shape: Ints) -> Array:
    """Reshape `x` without copying. One size may be -1, and strides that would need a copy are an error.

    >>> import numpy as np
    >>> import oddconv
    >>> oddconv.view_shape(np.arange(6), (2, -1)).tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    x = np.asarray(x)
    return _run("view_shape", shape_view(x, shape), x=x)


def view_shape_grad(grad: ArrayLike, x: ArrayLike, shape: Ints, *, wrt: str | Iterable[str] | None = None) -> Array:
    """The gradient of `view_shape`: `grad` viewed in the shape of `x`, or copied if its strides forbid that.

    >>> import numpy as np
    >>> import oddconv
    >>> oddconv.view_shape_grad(np.ones((2, 3)), np.zeros(6), (2, 3)).shape
    (6,)
    """
    problem = shape_view(np.asarray(x), shape)
    return _run("view_shape_grad", problem, grad=_checked_grad(grad, problem, wrt))


def view_dtype(x: ArrayLike, dtype: DTypeLike) -> Array:
    """The bytes of `x` read as `dtype`. The last axis grows or shrinks by the ratio of the item sizes.

    >>> import numpy as np
    >>> import oddconv
    >>> oddconv.view_dtype(np.zeros((2, 3), "float32"), "uint8").shape
    (2, 12)
    """
    x = np.asarray(x)
    return _run("view_dtype", dtype_view(x, dtype), x=x)


def view_dtype_grad(
    grad: ArrayLike, x: ArrayLike, dtype: DTypeLike, *, wrt: str | Iterable[str] | None = None
) -> Array:
    """The gradient's bytes read in the dtype of `x`, as PaddlePaddle defines it. This is no derivative.

    `grad` has the view's shape and dtype, and the result has those of `x`.

    >>> import numpy as np
    >>> import oddconv
    >>> oddconv.view_dtype_grad(np.zeros((2, 12), "uint8"), np.zeros((2, 3), "float32"), "uint8").shape
    (2, 3)
    """
    x = np.asarray(x)
    problem = dtype_view(x, dtype)
    grad = _checked_grad(grad, problem, wrt)
    if grad.dtype != problem.out_dtype:
        raise TypeError(f"grad must have the view's dtype, {problem.out_dtype}, got {grad.dtype}")
    return _run("view_dtype_grad", problem, grad=grad, dtype=x.dtype)


def as_strided(x: ArrayLike, shape: Ints, strides: Ints, offset: int = 0) -> Array:
    """A view of the memory of `x` with any `shape`. `strides` and `offset` count elements, as in PyTorch.

    >>> import numpy as np
    >>> import oddconv
    >>> oddconv.as_strided(np.arange(4), shape=(3, 2), strides=(1, 1)).tolist()
    [[0, 1], [1, 2], [2, 3]]
    """
    x = np.asarray(x)
    return _run("as_strided", strided_view(x, shape, strides, offset), x=x)


def as_strided_grad(
    grad: ArrayLike,
    x: ArrayLike,
    shape: Ints,
    strides: Ints,
    offset: int = 0,
    *,
    wrt: str | Iterable[str] | None = None,
) -> Array:
    """The gradient of `x`, given `grad` in the view's shape. An element that is shown several times gets the sum.

    >>> import numpy as np
    >>> import oddconv
    >>> oddconv.as_strided_grad(np.ones((3, 2)), np.zeros(4), shape=(3, 2), strides=(1, 1)).tolist()
    [1.0, 2.0, 2.0, 1.0]
    """
    x = np.asarray(x)
    problem = strided_view(x, shape, strides, offset)
    return _run("as_strided_grad", problem, grad=_checked_grad(grad, problem, wrt), x=x)
