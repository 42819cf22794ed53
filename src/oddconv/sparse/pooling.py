"""Sparse pooling in one to four spatial axes. Only stored sites take part."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import ArrayLike

from oddconv.base.checks import Ints, float_dtype
from oddconv.kernels.arrays import Differentiable
from oddconv.ops.sparse_pool import SPARSE_POOL, Mode
from oddconv.ops.tensor import check_sole_input
from oddconv.sparse.layer import route, spatial_rank
from oddconv.sparse.tensor import CooTensor, SparseTensor, grad_rows

_pooling = Differentiable(SPARSE_POOL)


class _Pool:
    """A validated call of either kind of pooling, which share a kernel."""

    def __init__(self, mode: Mode, x: CooTensor, kernel_size: Ints, stride: Ints | None, **settings: Any) -> None:
        spatial_rank("sparse_maxpool", x)
        float_dtype(x=x.values)
        self._route = route(x, "strided", kernel_size, stride=kernel_size if stride is None else stride, **settings)
        self._x, self._operands, self._mode = x, {"features": x.values, "table": self._route.table}, mode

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
    """The largest stored value in each window that has a site. `stride` defaults to the kernel size."""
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
    """The gradient of `x`. Of equal maxima, the one under the first tap gets it."""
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
    """The mean of the stored values in each window that has a site. `stride` defaults to the kernel size."""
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
    """The gradient of `x`."""
    return _Pool("average", x, kernel_size, stride, padding=padding, dilation=dilation, key=key).backward(grad, wrt)
