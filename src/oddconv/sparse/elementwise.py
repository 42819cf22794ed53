"""ReLU and addition."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, wanted
from oddconv.base.grouping import Groups, merge_sites, summing_dtype
from oddconv.kernels.plain.rows import run_row
from oddconv.ops.sites import Sites
from oddconv.ops.tensor import check_sole_input
from oddconv.sparse.sites import same_sites
from oddconv.sparse.tensor import SparseTensor, Tensor, grad_rows, numeric, real, row_for


class AddGrads(NamedTuple):
    """A gradient for each input, in that input's layout; None where it was not asked for."""

    x: Any = None
    y: Any = None


def relu(x: Tensor) -> Tensor:
    """ReLU: max(value, 0) for every stored value. The shape and all sites are kept.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 2]], [-1.0, 2.0], shape=(3,))
    >>> sparse.relu(x).values.tolist()
    [0.0, 2.0]
    """
    row = row_for("sparse_relu", x=x)
    return x._holding(run_row(row, x._problem, features=real("x", x.values)))


def relu_grad(grad: SparseTensor | ArrayLike, x: Tensor, *, wrt: str | Iterable[str] | None = None) -> Tensor:
    """The gradient of `relu`: `grad` where `x` is positive, and zero elsewhere. The result serves as `x` too.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 2]], [-1.0, 2.0], shape=(3,))
    >>> sparse.relu_grad([3.0, 4.0], x).values.tolist()
    [0.0, 4.0]
    """
    row = row_for("sparse_relu_grad", x=x)
    check_sole_input(wrt, "x")
    rows = grad_rows(grad, x._sites, x.values.shape[1:])
    return x._holding(run_row(row, x._problem, grad=rows, features=real("x", x.values)))


def _union(x: SparseTensor, y: SparseTensor) -> tuple[Sites, Groups | None]:
    """The sites of a sum and, unless both inputs have just those, how the rows of x and then y merge."""
    if (x.shape, x.sparse_dim) != (y.shape, y.sparse_dim):
        raise ValueError(
            f"y must have the shape of x, {x.shape} with {x.sparse_dim} sparse axes, got {y.shape} with {y.sparse_dim}"
        )
    if x.dtype != y.dtype:
        raise TypeError(f"y is {y.dtype} but x is {x.dtype}; use y.with_values(y.values.astype('{x.dtype}'))")
    if same_sites(x._sites, y._sites):
        return x._sites, None
    grid = x._sites.grid
    coords, groups = merge_sites(np.concatenate([x._sites.array.T, y._sites.array.T], axis=1).T, grid)
    return Sites(coords, grid), groups


def _addend(x: SparseTensor, y: ArrayLike) -> Array:
    """A dense `y` with as many axes as `x`."""
    y = numeric("y", y)
    if not np.can_cast(y.dtype, x.dtype, "same_kind"):
        raise TypeError(f"y is {y.dtype}, which does not fit x's {x.dtype}; convert one of them with astype")
    missing = len(x.shape) - y.ndim
    if missing < 0 or any(size not in (1, full) for size, full in zip(y.shape, x.shape[missing:], strict=True)):
        raise ValueError(
            f"y of shape {y.shape} must broadcast to x's shape {x.shape}, as a bias of shape {x.shape[-1:]} does"
        )
    return y.reshape((1,) * missing + y.shape)


def add(x: Tensor, y: Tensor | ArrayLike) -> Tensor:
    """The sum of two sparse tensors of one layout, or of a sparse tensor and a dense array.

    Equal indices keep their order; otherwise the result has the sorted union of the sites, zero sums included.
    A dense `y` broadcasts to the shape of `x` and is added at the stored sites only.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 2]], [-1.0, 2.0], shape=(3,))
    >>> sparse.add(x, sparse.coo_tensor([[1]], [5.0], shape=(3,))).values.tolist()
    [-1.0, 5.0, 2.0]
    >>> sparse.add(x, [10.0]).to_dense().tolist()
    [9.0, 0.0, 12.0]
    """
    row = row_for("sparse_add", x=x, y=y)
    if not isinstance(y, SparseTensor):
        values = run_row(row, x._problem, coords=x._sites.array, x=x.values, y=_addend(x, y))
        return x._holding(values)
    sites, groups = _union(x, y)
    return type(x)(
        sites, run_row(row, x._problem, x=x.values, y=y.values, groups=groups), {**y._partners, **x._partners}
    )


def add_grad(
    grad: SparseTensor | ArrayLike, x: Tensor, y: Tensor | ArrayLike, *, wrt: str | Iterable[str] | None = None
) -> AddGrads:
    """The gradients of `add`'s `x` and `y`, each in its input's shape and layout.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites. `wrt` names
    the inputs whose gradients are wanted, by default all; the others are None.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 2]], [-1.0, 2.0], shape=(3,))
    >>> sparse.add_grad([3.0, 4.0], x, [10.0]).y.tolist()
    [7.0]
    """
    row = row_for("sparse_add_grad", x=x, y=y)
    names = wanted(wrt, {"x": x, "y": y})
    if isinstance(y, SparseTensor):
        sites, groups = _union(x, y)
        operands: dict[str, Any] = {"groups": groups}
    else:
        sites = x._sites
        operands = {"coords": sites.array, "y_shape": _addend(x, y).shape}
    rows = grad_rows(grad, sites, x.values.shape[1:])
    is_wider = not isinstance(y, SparseTensor) and np.asarray(y).dtype != rows.dtype  # so its sums may outgrow float16
    terms = rows.astype(summing_dtype(rows.dtype), copy=False) if is_wider else rows
    grads = run_row(row, x._problem, grad=terms, wrt=names, **operands)
    if "x" in grads:
        grads["x"] = x._holding(grads["x"].astype(rows.dtype, copy=False))
    if "y" in grads:
        grads["y"] = y._holding(grads["y"]) if isinstance(y, SparseTensor) else grads["y"].reshape(np.shape(y))
    return AddGrads(**grads)
