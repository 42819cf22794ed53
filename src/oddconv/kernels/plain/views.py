"""Views. Each has a `strided` kernel that shares memory, and a `copy` kernel that never does."""

from collections.abc import Hashable

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.grouping import summing_dtype
from oddconv.base.memory import check_fits
from oddconv.dispatch.kernel import Declined, Score
from oddconv.dispatch.options import current
from oddconv.kernels.plain.function import FunctionKernel, serves
from oddconv.ops.views import ViewProblem


class _Strided(FunctionKernel):
    name = "strided"

    def score_spec(self, spec: Hashable, target: None) -> float | Declined:
        if not current().use_stride_kernel:
            return Declined("the option use_stride_kernel is False; set it to True to share memory")
        return Score.TUNED


class _Copy(FunctionKernel):
    name = "copy"


def _not_viewable(x: Array, how: str) -> ValueError:
    return ValueError(
        f"x of shape {x.shape} with byte strides {x.strides} cannot be viewed {how} without a copy; "
        "make it contiguous first with numpy.ascontiguousarray"
    )


@serves("view_shape", kind=_Strided)
def view_shape(p: ViewProblem, x: Array) -> Array:
    view = x.reshape(p.out_shape)
    if x.size and not np.may_share_memory(view, x):
        raise _not_viewable(x, f"in shape {p.out_shape}")
    return view


@serves("view_shape", kind=_Copy)
def copy_shape(p: ViewProblem, x: Array) -> Array:
    return x.copy().reshape(p.out_shape)


@serves("view_shape_grad", kind=_Strided)
def view_shape_grad(p: ViewProblem, grad: Array) -> Array:
    """A gradient's strides are not the caller's choice, so it is copied where it cannot be viewed."""
    return grad.reshape(p.shape)


@serves("view_shape_grad", kind=_Copy)
def copy_shape_grad(p: ViewProblem, grad: Array) -> Array:
    return grad.copy().reshape(p.shape)


@serves("view_dtype", kind=_Strided)
def view_dtype(p: ViewProblem, x: Array) -> Array:
    if p.out_dtype.itemsize != x.itemsize and x.size and x.shape[-1] > 1 and x.strides[-1] != x.itemsize:
        raise _not_viewable(x, f"as {p.out_dtype}")
    return _reinterpreted(x, p.out_dtype)


@serves("view_dtype", kind=_Copy)
def copy_dtype(p: ViewProblem, x: Array) -> Array:
    return _reinterpreted(x.copy(), p.out_dtype)


@serves("view_dtype_grad", kind=_Strided)
def view_dtype_grad(p: ViewProblem, grad: Array, dtype: np.dtype) -> Array:
    return _reinterpreted(np.asarray(grad, order="C"), dtype)


@serves("view_dtype_grad", kind=_Copy)
def copy_dtype_grad(p: ViewProblem, grad: Array, dtype: np.dtype) -> Array:
    return _reinterpreted(grad.copy(), dtype)


def _reinterpreted(x: Array, dtype: np.dtype) -> Array:
    """The bytes of `x` viewed as `dtype`.

    By way of bytes, since NumPy changes an item size only by a whole factor.
    """
    return x.view(dtype) if dtype.itemsize == x.itemsize else x.view(np.uint8).view(dtype)


@serves("as_strided", kind=_Strided)
def as_strided(p: ViewProblem, x: Array) -> Array:
    storage = x.transpose(_memory_order(x))
    if not storage.flags.c_contiguous:
        raise _not_viewable(x, "with other strides")
    return _window(p, storage.reshape(-1))


@serves("as_strided", kind=_Copy)
def copy_strided(p: ViewProblem, x: Array) -> Array:
    check_fits("the copy", p.out_shape, x.itemsize)
    return _window(p, x.transpose(_memory_order(x)).ravel()).copy()


@serves("as_strided_grad")
def as_strided_grad(p: ViewProblem, grad: Array, x: Array) -> Array:
    """Every element of x sums the gradients of all the places that show it."""
    check_fits("the gradient", p.out_shape, 8)
    sums = np.zeros(x.size, summing_dtype(grad.dtype))
    order = _memory_order(x)
    np.add.at(sums, _window(p, np.arange(x.size)).ravel(), grad.astype(sums.dtype, copy=False).ravel())
    return sums.astype(grad.dtype, copy=False).reshape(x.transpose(order).shape).transpose(np.argsort(order).tolist())


def _memory_order(x: Array) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    return sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))


def _window(p: ViewProblem, storage: Array) -> Array:
    strides = [step * storage.itemsize for step in p.strides]
    if storage.dtype.hasobject:  # these export no buffer
        return np.lib.stride_tricks.as_strided(storage[p.offset :], p.out_shape, strides)
    return np.ndarray(p.out_shape, storage.dtype, storage.view(np.uint8), p.offset * storage.itemsize, strides)
