"""The little of `cumm.tensorview` that clients use to pass arrays to a voxel generator and back."""

from oddconv.base.checks import Array

__all__ = ["Tensor", "from_numpy"]


class Tensor:
    """A NumPy array, with the methods of cumm's tensor."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    def dim(self, axis: int) -> int:
        return self.shape[axis]

    def numpy(self) -> Array:
        return self._array.copy()

    def numpy_view(self) -> Array:
        return self._array


def from_numpy(array: Array) -> Tensor:
    return Tensor(array)
