"""From dense tensors to sparse ones, and back."""

from collections.abc import Sequence

import torch

from oddconv.torch.minkowski.base import Tensor, check_tensor
from oddconv.torch.minkowski.layer import MinkowskiModuleBase
from oddconv.torch.minkowski.tensors import SparseTensor, TensorField


def dense_coordinates(shape: Sequence[int]) -> torch.Tensor:
    """The coordinates [cells, 1 + D] of every cell of a `shape` [B, C, *grid], in row-major order."""
    if len(shape) < 3:
        raise ValueError(f"shape must be (batch, channels, *grid), got {tuple(shape)}")
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:])))


def to_sparse(
    x: torch.Tensor, format: str | None = None, coordinates: None = None, device: torch.device | str | None = None
) -> SparseTensor:
    """A sparse tensor of the cells of `x` with any channel that is not zero.

    `format` names the axes, as in "BCXX", which is the default order, or "BXXC".

    >>> to_sparse(torch.eye(2).expand(1, 4, 2, 2)).C.tolist()
    [[0, 0, 0], [0, 1, 1]]
    """
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    axes = "BC" + "X" * (x.dim() - 2) if format is None else format
    if x.dim() < 3 or len(axes) != x.dim() or axes[0] != "B" or (axes.count("B"), axes.count("C")) != (1, 1):
        raise ValueError(
            f"x of shape {tuple(x.shape)} needs a batch axis first, a channel axis and a grid; got {axes!r}"
        )
    if coordinates is not None:
        raise ValueError("to_sparse finds the coordinates itself; to_sparse_all takes given ones")
    rows = x.movedim(axes.index("C"), -1)
    cells = (rows != 0).any(-1).nonzero()
    return SparseTensor(rows[cells.unbind(1)], cells.int(), device=device)


def to_sparse_all(dense_tensor: torch.Tensor, coordinates: torch.Tensor | None = None) -> SparseTensor:
    """A sparse tensor of every cell of [B, C, *grid]. `coordinates` may be kept from `dense_coordinates`."""
    coordinates = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates, device=dense_tensor.device)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """Turns a `TensorField`, or a dense tensor [B, C, *grid], into a `SparseTensor`.

    As in the original, a dense tensor loses its zeros only if `remove_zeros` is set and `coordinates` are given.
    """

    def __init__(self, remove_zeros: bool = True, coordinates: torch.Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros = remove_zeros
        self.coordinates = coordinates

    def forward(self, input: TensorField | torch.Tensor) -> SparseTensor:
        if not isinstance(input, torch.Tensor):
            check_tensor(self, input, TensorField)
            return input.sparse()
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    """Turns a `SparseTensor` into a dense tensor [B, C, *grid], of `shape` if that is given."""

    def __init__(self, shape: torch.Size | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> torch.Tensor:
        check_tensor(self, input, SparseTensor)
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    """Returns a tensor's features, [n, C]."""

    def forward(self, x: Tensor) -> torch.Tensor:
        check_tensor(self, x)
        return x.features
