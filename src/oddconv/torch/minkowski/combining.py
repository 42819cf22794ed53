"""Operations on several tensors, and on a tensor's set of sites: concatenation, sums, union, pruning, interpolation."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.compiler import is_compiling

from oddconv.torch.minkowski import lookups
from oddconv.torch.minkowski.base import Same, Tensor, check_tensor
from oddconv.torch.minkowski.layer import MinkowskiModuleBase
from oddconv.torch.minkowski.reductions import widened
from oddconv.torch.minkowski.tensors import SparseTensor


def _row_by_row(
    name: str, given: Sequence[Same | Sequence[Same]], function: Callable[[list[torch.Tensor]], torch.Tensor]
) -> Same:
    """`given` holds the tensors, or one list of them."""
    tensors: list[Same] = [x for each in given for x in (each if isinstance(each, Sequence) else [each])]
    if not tensors or not isinstance(first := tensors[0], Tensor):
        raise TypeError(f"{name} takes SparseTensors or TensorFields, got {[type(x).__name__ for x in tensors]}")
    for other in tensors[1:]:
        first._check_key(other, name)
    return first._like(function([x._features for x in tensors]))


def cat(*sparse_tensors: Same | Sequence[Same]) -> Same:
    """Concatenate the channels of tensors that have the same coordinate map key.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.cat(x, x).F.shape
    torch.Size([3, 8])
    """
    return _row_by_row("cat", sparse_tensors, lambda features: torch.cat(features, 1))


def _sum(*sparse_tensors: Same | Sequence[Same]) -> Same:
    """The elementwise sum of tensors that have the same coordinate map key."""
    return _row_by_row("sum", sparse_tensors, lambda features: _stacked(features).sum(0))


def mean(*sparse_tensors: Same | Sequence[Same]) -> Same:
    """The elementwise mean of tensors that have the same coordinate map key."""
    return _row_by_row("mean", sparse_tensors, lambda features: _stacked(features).mean(0))


def var(*sparse_tensors: Same | Sequence[Same]) -> Same:
    """The elementwise, biased variance of tensors that have the same coordinate map key."""
    return _row_by_row("var", sparse_tensors, lambda features: _variance(_stacked(features)))


def _variance(stacked: torch.Tensor) -> torch.Tensor:
    """In a half type, PyTorch's gradient would subtract a rounded mean."""
    return widened(stacked).var(0, correction=0).to(stacked.dtype)


def _stacked(features: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(torch.broadcast_tensors(*features))


class _Stack(nn.Sequential):
    """Gives the same input to each of its modules."""

    def _results(self, input: Same) -> list[Same]:
        return [module(input) for module in self]


class MinkowskiStackCat(_Stack):
    """Gives the same input to each of its modules, and returns the `cat` of their results."""

    def forward(self, input: Same) -> Same:
        return cat(*self._results(input))


class MinkowskiStackSum(_Stack):
    """Gives the same input to each of its modules, and returns the `sum` of their results."""

    def forward(self, input: Same) -> Same:
        return _sum(*self._results(input))


class MinkowskiStackMean(_Stack):
    """Gives the same input to each of its modules, and returns the `mean` of their results."""

    def forward(self, input: Same) -> Same:
        return mean(*self._results(input))


class MinkowskiStackVar(_Stack):
    """Gives the same input to each of its modules, and returns the `var` of their results."""

    def forward(self, input: Same) -> Same:
        return var(*self._results(input))


class MinkowskiUnion(nn.Module):
    """Adds tensors of one manager and width, on the union of their sites and under a new key.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> first = ME.MinkowskiPruning()(x, torch.tensor([True, False, False]))
    >>> ME.MinkowskiUnion()(x, first).F[:, 0].tolist()
    [1.0, 2.0, 1.0]
    """

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        if len(inputs) < 2:
            raise ValueError(f"MinkowskiUnion takes at least two tensors, got {len(inputs)}")
        check_tensor(self, inputs[0], SparseTensor)
        for other in inputs[1:]:
            inputs[0]._check_manager(other, "MinkowskiUnion")
        manager = inputs[0]._manager
        features = [x._features for x in inputs]
        if len(channels := {each.shape[1] for each in features}) > 1:
            raise ValueError(f"MinkowskiUnion needs tensors with the same channels, got {sorted(channels)}")
        name, places = manager._store.union([x._key.name for x in inputs])
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in features))
        out = features[0].new_zeros(manager._store.size(name), features[0].shape[1], dtype=dtype)
        out = widened(out) if len(features) > 2 else out  # a sum of two is rounded only once anyway
        for rows, each in zip(places, features, strict=True):
            out = out.scatter_add(0, rows[:, None].expand_as(each), each.to(out.dtype))
        return SparseTensor._at(manager, name, out.to(dtype))


class MinkowskiPruning(MinkowskiModuleBase):
    """Keeps the rows at which a `mask` [n] is true, in their order and under a new key.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiPruning()(x, torch.tensor([False, True, False])).C.tolist()
    [[0, 0, 0, 1]]
    """

    def forward(self, input: SparseTensor, mask: torch.Tensor) -> SparseTensor:
        check_tensor(self, input, SparseTensor)
        if not isinstance(mask, torch.Tensor) or mask.dtype not in (torch.bool, torch.uint8):
            raise TypeError(f"mask must be a tensor of booleans, got {getattr(mask, 'dtype', type(mask).__name__)}")
        if not is_compiling() and mask.shape != (len(input),):
            raise ValueError(f"mask must have one value for each of the {len(input)} rows, got {tuple(mask.shape)}")
        rows = lookups.true_rows(mask.to(input.device))
        kept = input._features.index_select(0, rows)
        return SparseTensor._at(input._manager, input._manager._store.pruned(input._key.name, rows), kept)


class MinkowskiInterpolation(MinkowskiModuleBase):
    """Interpolates a tensor's features multilinearly at points [q, 1 + D], giving a plain tensor [q, C].

    If asked, it also returns the (sites, points) and the weights of the corners that exist.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiInterpolation()(x, torch.tensor([[0, 0, 0, 1.5]])).tolist()
    [[0.5, 0.5, 0.5, 0.5]]
    """

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map = return_kernel_map
        self.return_weights = return_weights

    def forward(self, input: SparseTensor, tfield: torch.Tensor) -> torch.Tensor | tuple[object, ...]:
        check_tensor(self, input, SparseTensor)
        corners = input._manager._corners(input._key, tfield)
        out = corners.blend(input._features)
        if not (self.return_kernel_map or self.return_weights):
            return out
        sites, points, weights = corners.listed()
        return out, *[(sites, points)] * self.return_kernel_map, *[weights] * self.return_weights
