"""Conversions among dense arrays, COO and CSR."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, expect_shape, integers
from oddconv.kernels.plain.rows import run_row
from oddconv.ops.signatures import signature
from oddconv.ops.sites import Sites
from oddconv.ops.tensor import TensorProblem, check_sole_input, dtype_name
from oddconv.sparse.sites import merged
from oddconv.sparse.tensor import CooTensor, CsrTensor, SparseTensor, Tensor, grad_rows, numeric, row_for

_CLASSES: dict[str, type[SparseTensor]] = {"coo": CooTensor, "csr": CsrTensor}


def to_dense(x: SparseTensor) -> Array:
    """Convert a sparse tensor to an array of shape `x.shape`. Duplicate sites are summed.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 2]], [-1.0, 2.0], shape=(3,))
    >>> sparse.to_dense(x).tolist()
    [-1.0, 0.0, 2.0]
    """
    row_for("sparse_to_dense", x=x)
    return x.to_dense()


def to_dense_grad(grad: ArrayLike, x: Tensor, *, wrt: str | Iterable[str] | None = None) -> Tensor:
    """The gradient of `to_dense`: the array `grad`, of shape `x.shape`, read at the sites of `x`.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 2]], [-1.0, 2.0], shape=(3,))
    >>> sparse.to_dense_grad([10.0, 20.0, 30.0], x).values.tolist()
    [10.0, 30.0]
    """
    row = row_for("sparse_to_dense_grad", x=x)
    grad = numeric("grad", grad)
    check_sole_input(wrt, "x")
    expect_shape("grad", grad.shape, x.shape, "that of the result")
    return x._holding(run_row(row, x._problem, coords=x._sites.array, dense=grad))


def _check_matrices(problem: TensorProblem) -> None:
    if len(problem.shape) not in (2, 3) or problem.row_shape:
        raise ValueError(
            f"CSR holds a matrix or a batch of matrices, with every axis sparse, but x has shape {problem.shape} "
            f"with {problem.sparse_dim} sparse axes; use COO"
        )


def _occupied(x: Array, sparse_dim: int | None, layout: str) -> tuple[TensorProblem, Sites]:
    """The sites at which a dense array has anything but zeros."""
    if layout not in _CLASSES:
        raise ValueError(f"layout must be 'coo' or 'csr', got {layout!r}")
    axes = integers("sparse_dim", x.ndim if sparse_dim is None else sparse_dim)
    if len(axes) != 1 or not 1 <= axes[0] <= x.ndim:
        raise ValueError(f"sparse_dim must be from 1 to the {x.ndim} axes of x, got {sparse_dim!r}")
    occupied = x.any(tuple(range(axes[0], x.ndim)))
    coords = np.array(np.unravel_index(np.flatnonzero(occupied), occupied.shape), np.int64).T
    problem = TensorProblem(x.shape, axes[0], len(coords), dtype_name(x.dtype))
    if layout == "csr":
        _check_matrices(problem)
    return problem, Sites(coords, problem.grid)


def from_dense(x: ArrayLike, sparse_dim: int | None = None, *, layout: str = "coo") -> Any:
    """Convert an array to a sparse tensor of the sites at which it is not all zero, in sorted order.

    The first `sparse_dim` axes become sparse; by default, all of them. For a convolution's input [N, D, H, W, C] that
    is 4. `layout` is "coo" or "csr".

    >>> from oddconv import sparse
    >>> x = sparse.from_dense([[0, 0], [1, 2], [0, 3]], sparse_dim=1)
    >>> x.indices.tolist(), x.values.tolist()
    ([[1, 2]], [[1, 2], [0, 3]])
    """
    x = numeric("x", x)
    problem, sites = _occupied(x, sparse_dim, layout)
    row = signature(f"sparse_to_sparse_{layout}", x="dense")
    return _CLASSES[layout](sites, run_row(row, problem, coords=sites.array, dense=x))


def from_dense_grad(
    grad: SparseTensor | ArrayLike,
    x: ArrayLike,
    sparse_dim: int | None = None,
    *,
    layout: str = "coo",
    wrt: str | Iterable[str] | None = None,
) -> Array:
    """The gradient of `from_dense`: an array in the shape of `x`, zero away from the sites that were stored.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites.

    >>> from oddconv import sparse
    >>> sparse.from_dense_grad([3.0, 4.0], [1.0, 0.0, 2.0]).tolist()
    [3.0, 0.0, 4.0]
    """
    check_sole_input(wrt, "x")
    problem, sites = _occupied(numeric("x", x), sparse_dim, layout)
    row = signature(f"sparse_to_sparse_{layout}_grad", x="dense")
    dense: Array = run_row(row, problem, coords=sites.array, features=grad_rows(grad, sites, problem.row_shape))
    return dense


def _merged(op: str, x: SparseTensor, result: type[Tensor]) -> Tensor:
    row = row_for(op, x=x)
    sites, groups = merged(x._sites)
    return result(sites, run_row(row, x._problem, features=x.values, groups=groups), x._partners)


def _merged_grad(op: str, grad: SparseTensor | ArrayLike, x: Tensor, wrt: str | Iterable[str] | None) -> Tensor:
    row = row_for(op, x=x)
    check_sole_input(wrt, "x")
    sites, groups = merged(x._sites)
    return x._holding(run_row(row, x._problem, grad=grad_rows(grad, sites, x.values.shape[1:]), groups=groups))


def coalesce(x: Tensor) -> Tensor:
    """Sort the sites, and sum the rows of duplicates. Zeros are kept.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[2, 0, 2]], [1.0, 2.0, 4.0])
    >>> merged = sparse.coalesce(x)
    >>> merged.indices.tolist(), merged.values.tolist()
    ([[0, 2]], [2.0, 5.0])
    """
    return _merged("sparse_coalesce", x, type(x))


def coalesce_grad(grad: SparseTensor | ArrayLike, x: Tensor, *, wrt: str | Iterable[str] | None = None) -> Tensor:
    """The gradient of `coalesce`: every row of `x` gets the gradient of its site.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[2, 0, 2]], [1.0, 2.0, 4.0])
    >>> sparse.coalesce_grad([10.0, 20.0], x).values.tolist()
    [20.0, 10.0, 20.0]
    """
    return _merged_grad("sparse_coalesce_grad", grad, x, wrt)


def _check_convertible(x: object, source: type[SparseTensor]) -> None:
    if not isinstance(x, source):
        raise TypeError(f"x must be a {source.__name__}, got {type(x).__name__}; for an array, use from_dense")
    _check_matrices(x._problem)


def to_csr(x: CooTensor) -> CsrTensor:
    """Convert a COO matrix (rows, columns) or batch (batch, rows, columns) to CSR, summing duplicates.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 1], [1, 0]], [5.0, 7.0], shape=(2, 2))
    >>> sparse.to_csr(x).crows.tolist()
    [0, 1, 2]
    """
    _check_convertible(x, CooTensor)
    return _merged("sparse_to_sparse_csr", x, CsrTensor)


def to_csr_grad(grad: SparseTensor | ArrayLike, x: CooTensor, *, wrt: str | Iterable[str] | None = None) -> CooTensor:
    """The gradient of `to_csr`: every row of `x` gets the gradient of its site.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 1], [1, 0]], [5.0, 7.0], shape=(2, 2))
    >>> sparse.to_csr_grad([3.0, 4.0], x).to_dense().tolist()
    [[0.0, 3.0], [4.0, 0.0]]
    """
    _check_convertible(x, CooTensor)
    return _merged_grad("sparse_to_sparse_csr_grad", grad, x, wrt)


def to_coo(x: CsrTensor) -> CooTensor:
    """Convert a CSR tensor to a COO tensor of the same shape, which shares its values.

    >>> from oddconv import sparse
    >>> x = sparse.csr_tensor([0, 1, 2], [1, 0], [5.0, 7.0], shape=(2, 2))
    >>> sparse.to_coo(x).indices.tolist()
    [[0, 1], [1, 0]]
    """
    _check_convertible(x, CsrTensor)
    return CooTensor(x._sites, x._run("sparse_to_sparse_coo", features=x.values))


def to_coo_grad(grad: SparseTensor | ArrayLike, x: CsrTensor, *, wrt: str | Iterable[str] | None = None) -> CsrTensor:
    """The gradient of `to_coo`: a CSR tensor on the sites of `x`.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites.

    >>> from oddconv import sparse
    >>> x = sparse.csr_tensor([0, 1, 2], [1, 0], [5.0, 7.0], shape=(2, 2))
    >>> sparse.to_coo_grad([3.0, 4.0], x).to_dense().tolist()
    [[0.0, 3.0], [4.0, 0.0]]
    """
    _check_convertible(x, CsrTensor)
    check_sole_input(wrt, "x")
    return x._holding(x._run("sparse_to_sparse_coo_grad", grad=grad_rows(grad, x._sites, ())))
