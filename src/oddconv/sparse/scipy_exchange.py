"""Exchange with `scipy.sparse`, which is imported only here and only when asked for."""

from typing import Any

import numpy as np

from oddconv.sparse.construct import coo_tensor, csr_tensor
from oddconv.sparse.tensor import CooTensor, CsrTensor, SparseTensor


def from_scipy(matrix: Any) -> CooTensor | CsrTensor:
    """A copy of a SciPy sparse array or matrix: CSR if it is a CSR matrix, and otherwise COO.

    >>> from oddconv import sparse
    >>> from scipy.sparse import csr_array
    >>> sparse.from_scipy(csr_array([[0.0, 5.0], [7.0, 0.0]]))
    CsrTensor(shape=(2, 2), nnz=2, dtype=float64)
    """
    if not hasattr(matrix, "tocoo"):
        raise TypeError(
            f"matrix must come from scipy.sparse, got {type(matrix).__name__}; for an array, use from_dense"
        )
    if matrix.format == "csr" and matrix.ndim == 2:
        stored = matrix.indptr[-1]
        return csr_tensor(matrix.indptr, matrix.indices[:stored], matrix.data[:stored].copy(), matrix.shape)
    coo = matrix.tocoo()
    return coo_tensor(np.array(coo.coords), coo.data.copy(), coo.shape)


def to_scipy(x: SparseTensor) -> Any:
    """A copy as a `csr_array` if `x` is one CSR matrix, and otherwise as a `coo_array` of as many axes.

    >>> from oddconv import sparse
    >>> x = sparse.coo_tensor([[0, 1], [1, 0]], [5.0, 7.0], shape=(2, 2))
    >>> sparse.to_scipy(x).toarray().tolist()
    [[0.0, 5.0], [7.0, 0.0]]
    """
    if not isinstance(x, SparseTensor):
        raise TypeError(f"x must be a sparse tensor, got {type(x).__name__}")
    if x.dtype == np.float16:
        raise TypeError("x is float16, which SciPy lacks; use x.with_values(x.values.astype('float32'))")
    import scipy.sparse

    if isinstance(x, CsrTensor) and len(x.shape) == 2:
        return scipy.sparse.csr_array((x.values, x.cols, x.crows), x.shape, copy=True)
    rows, *within = (axis.ravel() for axis in np.indices(x.values.shape))  # SciPy has no dense axes
    return scipy.sparse.coo_array((x.values.flatten(), (*x._sites.array.T[:, rows], *within)), x.shape)
