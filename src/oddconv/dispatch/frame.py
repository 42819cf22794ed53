"""How a framework's arrays on one device reach a kernel. NumPy's way is here; PyTorch's are in `oddconv.torch`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from oddconv.base.checks import Array, Shape, float_dtype
from oddconv.base.memory import address_of, empty_image, is_channels_last
from oddconv.ops.tensor import dtype_name


class Layout(NamedTuple):
    """An operand's shape, strides in elements, and dtype, which is empty if it is misaligned or byte-swapped."""

    shape: Shape
    strides: Shape
    dtype: str


class Frame:
    """An adapter between a framework's arrays and one device's kernels. This base class is NumPy's, on the CPU."""

    device = "cpu"  # whose kernels run
    target: Any = None  # which GPU, for those
    direct_bytes = 4 << 10  # the largest result for which `new_empty` is the quickest way
    result_array: Callable[[Shape, np.dtype], Array] | None = None  # for results in the framework's own memory
    address: Callable[[Any], int] = staticmethod(address_of)

    def threads(self) -> int | None:
        """The size of the framework's own OpenMP team, if it lends one."""
        return None

    def dtype(self, floats: Mapping[str, Any]) -> str:
        """The problem's dtype for these operands, or a TypeError if they do not go together."""
        return float_dtype(**floats)

    def dtype_name(self, x: Any) -> str:
        return dtype_name(x.dtype)

    def is_channels_last(self, x: Any) -> bool:
        return is_channels_last(x)

    def layout(self, x: Any) -> Layout:
        readable = x.flags.aligned and x.dtype.isnative and not any(stride % x.itemsize for stride in x.strides)
        strides = tuple([stride // x.itemsize for stride in x.strides])
        return Layout(x.shape, strides, dtype_name(x.dtype) if readable else "")

    def guarded(self, run: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap a kernel's function so that it runs in the state that the device needs. NumPy needs none."""
        return run

    def native(self, x: Any) -> Any:
        """Convert an operand to what the device's kernels take: a NumPy array on a CPU, a tensor on a GPU."""
        return x

    def own(self, x: Any) -> Any:
        """Convert a kernel's result to the framework's own type: the inverse of `native`."""
        return x

    def new_empty(self, like: Any, shape: Shape) -> Any:
        return np.empty(shape, like.dtype)

    def dense(self, x: Any, dtype: str, channels_last: bool) -> Any:
        """A contiguous copy in the given dtype and memory order."""
        copy: Array = empty_image(x.shape, dtype, channels_last)
        np.copyto(copy, x, "unsafe")
        return copy


ARRAYS = Frame()
