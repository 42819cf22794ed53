"""Containers that branch a sparse tensor into a list, and merge a list into one."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from oddconv.torch.engine import private
from oddconv.torch.sparse.core import SparseConvTensor, SparseModule
from oddconv.torch.sparse.functional import sparse_add
from oddconv.torch.widths import widened


class KeepsSize:
    def input_spatial_size(self, out_size: Sequence[int]) -> Sequence[int]:
        return out_size


class ConcatTable(SparseModule):
    """A container that gives the same input to each child, and returns the list of their results.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> branches = sparse.ConcatTable().add(sparse.Identity()).add(sparse.SubMConv3d(4, 4, 3))
    >>> sparse.JoinTable()(branches(x)).features.shape, sparse.AddTable()(branches(x)).features.shape
    (torch.Size([3, 8]), torch.Size([3, 4]))
    """

    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(private.children(self))), module)
        return self

    def input_spatial_size(self, out_size: Any) -> Any:
        return private.children(self)["0"].input_spatial_size(out_size)

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in private.children(self).values() if module is not None]


class JoinTable(KeepsSize, SparseModule):
    """Concatenates the channels of tensors on the same sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat([input[0]._aligned(x) for x in input], 1))


class AddTable(KeepsSize, SparseModule):
    """Adds tensors on the same sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        first, *others = input
        if len(others) < 2:
            return first + others[0] if others else first
        terms = [first._aligned(x) for x in input]
        dtype = functools.reduce(torch.promote_types, [term.dtype for term in terms])
        return first.replace_feature(sum(terms[1:], widened(terms[0])).to(dtype))


class AddTableMisaligned(KeepsSize, SparseModule):
    """Adds tensors on any sites, as `functional.sparse_add`."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)
