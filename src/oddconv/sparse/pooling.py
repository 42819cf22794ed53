"""Sparse pooling in one to four spatial axes. Only stored sites take part."""

from collections.abc import Iterable

from numpy.typing import ArrayLike

from oddconv.base.checks import Ints, float_dtype
from oddconv.kernels.arrays import Arrays, Differentiable
from oddconv.ops.sparse_pool import SPARSE_POOL, Mode
from oddconv.ops.tensor import check_sole_input
from oddconv.sparse.layer import route, spatial_rank
from oddconv.sparse.tensor import CooTensor, SparseTensor, grad_rows

_pooling = Differentiable(SPARSE_POOL)


class _Pool:
    """A validated call of either kind of pooling, which share a kernel."""

    def __init__(
        self,
        mode: Mode,
        x: CooTensor,
        kernel_size: Ints,
        stride: Ints | None,
        *,
        padding: Ints,
        dilation: Ints,
        key: str | None,
    ) -> None:
        spatial_rank("sparse_maxpool", x)
        float_dtype(x=x.values)
        stride = kernel_size if stride is None else stride
        self._route = route(x, "strided", kernel_size, stride=stride, padding=padding, dilation=dilation, key=key)
        self._x = x
        self._operands: Arrays = {"features": x.values, "table": self._route.table}
        self._mode = mode

    def forward(self) -> CooTensor:
        return self._route.tensor(_pooling(self._operands, {"mode": self._mode}))

    def backward(self, grad: SparseTensor | ArrayLike, wrt: str | Iterable[str] | None) -> CooTensor:
        check_sole_input(wrt, "x")
        rows = grad_rows(grad, self._route.sites, self._x.values.shape[1:])
        return self._x._holding(_pooling.backward(rows, self._operands, {"mode": self._mode}, None)["features"])


def max_pool(
    x: CooTensor,
    kernel_size: Ints,
    *,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    key: str | None = None,
) -> CooTensor:
    """Sparse max pooling: the largest stored value in each window. Empty cells take no part.

    `x` has shape (N, *size, C), and the result (N, *output size, C), with a site for each window that holds one.
    `stride` defaults to the kernel size. `key` is a name by which an `inverse_conv` finds this layer.

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> sites = [[0, 0], [0, 0], [0, 0], [0, 1]]  # rows of batch, z, y and x: two neighbours
    >>> x = sparse.coo_tensor(sites, np.array([[1], [3]], "float32"), shape=(1, 4, 4, 4, 1))
    >>> sparse.max_pool(x, 2).values.tolist()
    [[3.0]]
    """
    return _Pool("max", x, kernel_size, stride, padding=padding, dilation=dilation, key=key).forward()


def max_pool_grad(
    grad: SparseTensor | ArrayLike,
    x: CooTensor,
    kernel_size: Ints,
    *,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    key: str | None = None,
    wrt: str | Iterable[str] | None = None,
) -> CooTensor:
    """The gradient of `max_pool`, on the sites of `x`. Of equal maxima, the one under the first tap gets it.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites.

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> sites = [[0, 0], [0, 0], [0, 0], [0, 1]]  # rows of batch, z, y and x: two neighbours
    >>> x = sparse.coo_tensor(sites, np.array([[1], [3]], "float32"), shape=(1, 4, 4, 4, 1))
    >>> sparse.max_pool_grad(np.ones((1, 1), "float32"), x, 2).values.tolist()
    [[0.0], [1.0]]
    """
    return _Pool("max", x, kernel_size, stride, padding=padding, dilation=dilation, key=key).backward(grad, wrt)


def avg_pool(
    x: CooTensor,
    kernel_size: Ints,
    *,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    key: str | None = None,
) -> CooTensor:
    """Sparse average pooling: the mean of the stored values in each window. Empty cells are not counted.

    `x` has shape (N, *size, C), and the result (N, *output size, C), with a site for each window that holds one.
    `stride` defaults to the kernel size. `key` is a name by which an `inverse_conv` finds this layer.

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> sites = [[0, 0], [0, 0], [0, 0], [0, 1]]  # rows of batch, z, y and x: two neighbours
    >>> x = sparse.coo_tensor(sites, np.array([[1], [3]], "float32"), shape=(1, 4, 4, 4, 1))
    >>> sparse.avg_pool(x, 2).values.tolist()
    [[2.0]]
    """
    return _Pool("average", x, kernel_size, stride, padding=padding, dilation=dilation, key=key).forward()


def avg_pool_grad(
    grad: SparseTensor | ArrayLike,
    x: CooTensor,
    kernel_size: Ints,
    *,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    key: str | None = None,
    wrt: str | Iterable[str] | None = None,
) -> CooTensor:
    """The gradient of `avg_pool`, on the sites of `x`. A window's sites get equal shares.

    `grad` is the result's gradient: a sparse tensor, or an array with a row for each of the result's sites.

    >>> import numpy as np
    >>> from oddconv import sparse
    >>> sites = [[0, 0], [0, 0], [0, 0], [0, 1]]  # rows of batch, z, y and x: two neighbours
    >>> x = sparse.coo_tensor(sites, np.array([[1], [3]], "float32"), shape=(1, 4, 4, 4, 1))
    >>> sparse.avg_pool_grad(np.ones((1, 1), "float32"), x, 2).values.tolist()
    [[0.5], [0.5]]
    """
    return _Pool("average", x, kernel_size, stride, padding=padding, dilation=dilation, key=key).backward(grad, wrt)
