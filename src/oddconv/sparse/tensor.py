"""The COO and CSR containers: immutable sites, and an array of values with one row for each."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from oddconv.base.checks import Array, Shape, expect_shape
from oddconv.base.grouping import find_sites, site_keys
from oddconv.base.memory import check_fits
from oddconv.kernels.plain.rows import run_row
from oddconv.ops.signatures import Signature, signature
from oddconv.ops.sites import Sites
from oddconv.ops.tensor import TensorProblem, dtype_name
from oddconv.sparse.sites import Partner, frozen, merged, same_sites

Tensor = TypeVar("Tensor", bound="SparseTensor")


class SparseTensor:
    """What both layouts have in common. Make one with `coo_tensor`, `csr_tensor` or a conversion."""

    layout: ClassVar[str]

    def __init__(self, sites: Sites, values: Array, partners: Mapping[str, Partner] | None = None) -> None:
        frozen(sites.array)
        self._sites = sites
        self._values = values
        self._partners = partners or {}

    @property
    def values(self) -> Array:
        """The stored values, [nnz, *dense axes]. They may be written to."""
        return self._values

    @property
    def shape(self) -> Shape:
        return self._sites.grid + self._values.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self._values.dtype

    @property
    def nnz(self) -> int:
        """The number of stored rows, zeros and duplicates included."""
        return len(self._values)

    @property
    def sparse_dim(self) -> int:
        """The number of leading axes that are sparse."""
        return len(self._sites.grid)

    def with_values(self: Tensor, values: ArrayLike) -> Tensor:
        """Other values on the same sites, sharing their rulebooks and keys."""
        values = numeric("values", values)
        if values.shape[:1] != (self.nnz,) or (self.layout == "csr" and values.ndim != 1):
            raise ValueError(f"values must have one row for each of {self.nnz} sites, got shape {values.shape}")
        return self._holding(values)

    def to_dense(self) -> Array:
        """The dense array. Duplicate sites are summed."""
        check_fits("the dense array", self.shape, self.dtype.itemsize)
        sites, values = self._distinct()
        dense: Array = self._run("sparse_to_dense", coords=sites.array, features=values)
        return dense

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"expected an array, got {self!r}; use its .values or .to_dense()")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._sites, self._values, self._partners)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype})"

    def _holding(self: Tensor, values: Array) -> Tensor:
        return type(self)(self._sites, values, self._partners)

    def _distinct(self) -> tuple[Sites, Array]:
        """The sites and values without duplicates, in any order."""
        sites, groups = merged(self._sites)
        return (self._sites, self._values) if len(sites.array) == self.nnz else (sites, groups.sum(self._values))

    @property
    def _problem(self) -> TensorProblem:
        return TensorProblem(self.shape, self.sparse_dim, self.nnz, dtype_name(self.dtype))

    def _run(self, op: str, /, **operands: object) -> Any:
        """Run the kernel of an operator whose only input is this tensor."""
        return run_row(signature(op, x=self.layout), self._problem, **operands)


class CooTensor(SparseTensor):
    """A sparse tensor in coordinate format. Make one with `coo_tensor`, `from_dense` or `voxelize`.

    It has `values` [nnz, *dense axes] at `indices` [sparse_dim, nnz]. A column of the indices is a *site*. Sites may
    come in any order, and may repeat.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 2]], [[1.0, 2.0], [3.0, 4.0]])
    >>> x.shape, x.sparse_dim, x.nnz
    ((3, 2), 1, 2)
    """

    layout = "coo"

    @property
    def indices(self) -> Array:
        """The sites' coordinates, [sparse_dim, nnz], read-only."""
        coords: Array = self._sites.array
        return coords.T


class CsrTensor(SparseTensor):
    """A sparse matrix, or a batch of them, in compressed sparse row format. Make one with `csr_tensor` or `to_csr`.

    Row i has `values[crows[i]:crows[i + 1]]`, in the columns that `cols` [nnz] lists there.

    >>> from oddconv import sparse
    >>> x = sparse.from_dense([[0, 5], [7, 0]], layout="csr")
    >>> x.crows.tolist(), x.cols.tolist(), x.values.tolist()
    ([0, 1, 2], [1, 0], [5, 7])
    """

    layout = "csr"

    @cached_property
    def crows(self) -> Array:
        """Where each row begins, read-only: rows + 1 numbers for each matrix, counting from 0 in each."""
        coords = self._sites.array
        *batch, rows, _ = self.shape
        matrices = math.prod(batch)
        check_fits("crows", (matrices, rows + 1), 8)
        lengths = np.bincount(site_keys(coords[:, :-1], self.shape[:-1]), minlength=matrices * rows)
        crows = np.zeros((matrices, rows + 1), coords.dtype)
        np.cumsum(lengths.reshape(matrices, rows), axis=1, out=crows[:, 1:])
        return frozen(crows.ravel())

    @property
    def cols(self) -> Array:
        """Each value's column, [nnz], read-only."""
        coords: Array = self._sites.array
        return coords[:, -1]


def layout_of(operand: object) -> str:
    return operand.layout if isinstance(operand, SparseTensor) else "dense"


def row_for(op: str, **inputs: object) -> Signature:
    """The signature that these inputs choose. A layout that the operator lacks is an error."""
    return signature(op, **{name: layout_of(operand) for name, operand in inputs.items()})


def numeric(name: str, operand: ArrayLike) -> Array:
    array = np.asarray(operand)
    if not np.can_cast(array.dtype, np.clongdouble):
        raise TypeError(f"{name} must be an array of numbers, got {type(operand).__name__} of dtype {array.dtype}")
    return array


def real(name: str, operand: ArrayLike) -> Array:
    array = numeric(name, operand)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must have real values, got {array.dtype}")
    return array


def grad_rows(grad: "SparseTensor | ArrayLike", sites: Sites, row_shape: Shape) -> Array:
    """The gradient of a sparse result, as one row for each of the result's sites.

    It may come as that array already, or as a sparse tensor that is matched site by site.
    """
    if not isinstance(grad, SparseTensor):
        rows = numeric("grad", grad)
        expect_shape("grad", rows.shape, (len(sites.array), *row_shape), "that of the result's values")
        return rows
    expect_shape("grad", grad.shape, sites.grid + row_shape, "that of the result")
    expect_shape("the values of grad", grad.values.shape, (grad.nnz, *row_shape), "the result's dense axes")
    if same_sites(grad._sites, sites):
        return grad.values
    known, groups = merged(grad._sites)
    padded = np.concatenate([groups.sum(grad.values), np.zeros((1, *row_shape), grad.dtype)])
    return padded.take(find_sites(sites.array, known.array, sites.grid), axis=0)
