"""Building sparse tensors from their arrays, and taking those out again."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, Ints, Shape, expect_shape, integers, wanted
from oddconv.kernels.plain.rows import run_row
from oddconv.ops.signatures import signature
from oddconv.ops.sites import Sites
from oddconv.ops.tensor import TensorProblem, check_sole_input, dtype_name
from oddconv.sparse.tensor import CooTensor, CsrTensor, SparseTensor, Tensor, grad_rows, numeric, row_for


class TensorGrads(NamedTuple):
    """The gradient of a constructor's values; its other inputs are integers."""

    values: Array | None = None


def _index_array(name: str, operand: ArrayLike) -> Array:
    """int32 and int64 are kept, and other integers widened."""
    array = np.asarray(operand)
    if array.dtype in (np.int32, np.int64):
        return array
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be integers, got {array.dtype}; round them and convert with astype")
    return array.astype(np.int64)


def _checked_shape(shape: Ints) -> Shape:
    sizes = integers("shape", shape)
    if not all(0 <= size < 2**63 for size in sizes):
        raise ValueError(f"shape must be sizes from 0 to 2**63 - 1, got {shape!r}")
    return sizes


def coo_tensor(indices: ArrayLike, values: ArrayLike, shape: Ints | None = None) -> CooTensor:
    """A tensor with `values` [n, *dense axes] at `indices` [sparse axes, n]. Rows are neither sorted nor merged.

    For a convolution, indices are (batch, z, y, x), values [n, C] and `shape` (N, D, H, W, C). Without a
    shape, each sparse axis ends at its largest index. The indices are copied; the values are not.

    >>> from oddconv import sparse
    >>> sparse.coo_tensor([[0, 1], [1, 0]], [5.0, 7.0], shape=(2, 2)).to_dense().tolist()
    [[0.0, 5.0], [7.0, 0.0]]
    """
    indices = _index_array("indices", indices)
    values = numeric("values", values)
    if indices.ndim != 2 or not len(indices):
        raise ValueError(f"indices must have shape (sparse axes, sites), got {indices.shape}")
    sparse_dim, rows = indices.shape
    if values.shape[:1] != (rows,):
        hint = "; transpose the indices" if values.shape[:1] == (sparse_dim,) else ""
        raise ValueError(
            f"values must have one row for each of the {rows} sites in indices {indices.shape}, got shape "
            f"{values.shape}{hint}"
        )
    if shape is None:
        shape = (*(largest + 1 for largest in indices.max(1, initial=-1).tolist()), *values.shape[1:])
    problem = TensorProblem(_checked_shape(shape), sparse_dim, rows, dtype_name(values.dtype))
    if len(problem.shape) < sparse_dim or problem.row_shape != values.shape[1:]:
        raise ValueError(
            f"shape must be {sparse_dim} sizes for the axes of indices, then the dense axes of values, "
            f"{values.shape[1:]}; got {problem.shape}"
        )
    coords = run_row(signature("sparse_sparse_coo_tensor"), problem, indices=indices)
    return CooTensor(Sites(coords, problem.grid), values)


def csr_tensor(crows: ArrayLike, cols: ArrayLike, values: ArrayLike, shape: Ints) -> CsrTensor:
    """A matrix, or a batch of them, whose row i has `values[crows[i]:crows[i + 1]]` in those `cols`.

    A batch lists its matrices' arrays end to end, each `crows` counting from 0, or stacks them on a first axis.

    `crows` is [rows + 1], and `cols` and `values` are [n]. `shape` is (rows, columns) or (batch, rows, columns).

    >>> from oddconv import sparse
    >>> sparse.csr_tensor([0, 1, 2], [1, 0], [5.0, 7.0], shape=(2, 2)).to_dense().tolist()
    [[0.0, 5.0], [7.0, 0.0]]
    """
    crows = _index_array("crows", crows)
    cols = _index_array("cols", cols)
    values = numeric("values", values)
    sizes = _checked_shape(shape)
    if len(sizes) not in (2, 3):
        raise ValueError(f"shape must be (rows, columns) or (batch, rows, columns), got {sizes}")
    matrices = math.prod(sizes[:-2])
    rows = sizes[-2]
    if crows.shape != (*sizes[:-2], rows + 1):
        expect_shape("crows", crows.shape, (matrices * (rows + 1),), "rows + 1 numbers for each matrix")
    expect_shape("values", values.shape, cols.shape, "that of cols")
    crows = crows.reshape(matrices, rows + 1)
    counts = crows[:, -1].tolist()
    if crows[:, 0].any() or (crows[:, 1:] < crows[:, :-1]).any():
        raise ValueError(f"crows must start at 0 and never decrease within a matrix, got {crows.ravel()}")
    stacked = len(sizes) == 3 and cols.ndim == 2 and counts == [cols.shape[1]] * len(cols)
    if not stacked:
        expect_shape("cols", cols.shape, (sum(counts),), "as many as crows counts")
    problem = TensorProblem(sizes, len(sizes), cols.size, dtype_name(values.dtype))
    cols = cols.astype(np.promote_types(crows.dtype, cols.dtype), copy=False).ravel()
    coords = run_row(signature("sparse_sparse_csr_tensor"), problem, crows=crows, cols=cols)
    return CsrTensor(Sites(coords, sizes), values.reshape(-1))


def _values_grad(
    op: str, grad: SparseTensor | ArrayLike, out: SparseTensor, shape: Shape, wrt: str | Iterable[str] | None
) -> TensorGrads:
    rows = grad_rows(grad, out._sites, out.values.shape[1:])
    if not wanted(wrt, {"values": out}):
        return TensorGrads()
    return TensorGrads(run_row(signature(op), out._problem, grad=rows).reshape(shape))


def coo_tensor_grad(
    grad: SparseTensor | ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    shape: Ints | None = None,
    *,
    wrt: str | Iterable[str] | None = None,
) -> TensorGrads:
    """The gradient of `coo_tensor`'s values, in their shape.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites.

    >>> from oddconv import sparse
    >>> grad = sparse.from_dense([10.0, 20.0, 30.0])
    >>> sparse.coo_tensor_grad(grad, [[2, 0]], [1.0, 1.0]).values.tolist()
    [30.0, 10.0]
    """
    out = coo_tensor(indices, values, shape)
    return _values_grad("sparse_sparse_coo_tensor_grad", grad, out, np.shape(values), wrt)


def csr_tensor_grad(
    grad: SparseTensor | ArrayLike,
    crows: ArrayLike,
    cols: ArrayLike,
    values: ArrayLike,
    shape: Ints,
    *,
    wrt: str | Iterable[str] | None = None,
) -> TensorGrads:
    """The gradient of `csr_tensor`'s values, in their shape.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites.

    >>> from oddconv import sparse
    >>> sparse.csr_tensor_grad([3.0, 4.0], [0, 1, 2], [1, 0], [5.0, 7.0], (2, 2)).values.tolist()
    [3.0, 4.0]
    """
    out = csr_tensor(crows, cols, values, shape)
    return _values_grad("sparse_sparse_csr_tensor_grad", grad, out, np.shape(values), wrt)


def values(x: SparseTensor) -> Array:
    """The stored values of `x`, [nnz, *dense axes]: `x.values` as an operator, which has a gradient.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 2]], [-1.0, 2.0], shape=(3,))
    >>> sparse.values(x).tolist()
    [-1.0, 2.0]
    """
    out: Array = run_row(row_for("sparse_values", x=x), x._problem, features=x.values)
    return out


def values_grad(grad: ArrayLike, x: Tensor, *, wrt: str | Iterable[str] | None = None) -> Tensor:
    """The gradient of `values`: a sparse tensor with `grad` [nnz, *dense axes] on the sites of `x`.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 2]], [-1.0, 2.0], shape=(3,))
    >>> sparse.values_grad([3.0, 4.0], x).to_dense().tolist()
    [3.0, 0.0, 4.0]
    """
    row = row_for("sparse_values_grad", x=x)
    check_sole_input(wrt, "x")
    return x._holding(run_row(row, x._problem, grad=grad_rows(grad, x._sites, x.values.shape[1:])))


def indices(x: CooTensor) -> Array:
    """The coordinates of `x`, [sparse axes, nnz]: `x.indices` as an operator.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 2]], [-1.0, 2.0], shape=(3,))
    >>> sparse.indices(x).tolist()
    [[0, 2]]
    """
    out: Array = run_row(row_for("sparse_indices", x=x), x._problem, coords=x._sites.array)
    return out


def indices_grad(grad: ArrayLike, x: CooTensor, *, wrt: str | Iterable[str] | None = None) -> CooTensor:
    """The gradient of `indices`: zeros on the sites of `x`, since its indices do not depend on its values.

    `grad` has the indices' shape, [sparse axes, nnz].

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 2]], [-1.0, 2.0], shape=(3,))
    >>> sparse.indices_grad([[1, 1]], x).values.tolist()
    [0.0, 0.0]
    """
    row = row_for("sparse_indices_grad", x=x)
    check_sole_input(wrt, "x")
    expect_shape("grad", np.shape(grad), x.indices.shape, "that of the indices")
    return x._holding(run_row(row, x._problem, features=x.values))
