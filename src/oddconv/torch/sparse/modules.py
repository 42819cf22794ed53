"""`SparseSequential`, and the small modules that go in it."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy

from oddconv.torch.engine import private
from oddconv.torch.engine.stock import is_stock
from oddconv.torch.sparse.conv import SparseConvolution
from oddconv.torch.sparse.core import SparseConvTensor
from oddconv.torch.sparse.core import SparseModule as SparseModule
from oddconv.torch.sparse.norm import OnFeatures
from oddconv.torch.sparse.norm import SparseBatchNorm as SparseBatchNorm
from oddconv.torch.sparse.norm import SparseSyncBatchNorm as SparseSyncBatchNorm
from oddconv.torch.sparse.tables import KeepsSize
from oddconv.torch.sparse_core.fusion import NORMS, is_fixed_norm, is_plain, may_fuse


class SparseReLU(OnFeatures, nn.ReLU):
    """`torch.nn.ReLU` on a sparse tensor's features, or on a plain tensor."""


_RELUS = (nn.ReLU, SparseReLU)
_NORMS = (*NORMS, SparseBatchNorm, SparseSyncBatchNorm)


class SparseIdentity(OnFeatures, nn.Identity):
    """Gives a sparse tensor with the same features and sites, or a plain tensor as it is."""


class Identity(KeepsSize, nn.Identity):
    """Returns its input, as the shortcut in a `ConcatTable`."""


class ToDense(SparseModule):
    """Turns a sparse tensor into a dense one, [N, C, *grid]."""

    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    """Sets a sparse tensor's `grid` to None, in place."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


class PrintTensorMeta(nn.Module):
    """Prints the minimum, the maximum and the mean of the features."""

    def forward(self, x: SparseConvTensor | Tensor) -> SparseConvTensor | Tensor:
        values = x.features if isinstance(x, SparseConvTensor) else x
        print(values.min(), values.max(), values.mean())
        return x


class PrintCurrentTime(nn.Module):
    """Prints the seconds since it was made or reset."""

    def __init__(self) -> None:
        super().__init__()
        self.first_time = time.time()

    def forward(self, x: Any, msg: str = "", reset: bool = False) -> Any:
        if reset:
            self.first_time = time.time()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        print(msg, time.time() - self.first_time)
        return x


def is_spconv_module(module: nn.Module) -> bool:
    """Whether a module takes a sparse tensor, and not just its features."""
    return isinstance(module, (SparseModule, OnFeatures))


def is_sparse_conv(module: nn.Module) -> bool:
    return isinstance(module, SparseConvolution)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    """Give each sparse module its path in the model as its name, which only spconv's timers read."""
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            vars(child)["_sparse_unique_name"] = name


class SparseSequential(SparseModule):
    """A container that runs modules in order. They come by position, as an `OrderedDict`, or by keyword.

    Sparse modules get the sparse tensor, and all others its features [n, C]. Without gradients, a convolution and the
    `BatchNorm1d` (in eval mode) and `ReLU` after it run as one kernel.

    >>> import torch
    >>> from oddconv.torch import sparse
    >>> indices = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 2, 2, 2]], dtype=torch.int32)
    >>> x = sparse.SparseConvTensor(torch.ones(3, 4), indices, spatial_shape=[4, 4, 4], batch_size=1)
    >>> net = sparse.SparseSequential(sparse.SubMConv3d(4, 8, 3), torch.nn.BatchNorm1d(8), torch.nn.ReLU())
    >>> net(x).features.shape
    torch.Size([3, 8])
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = args[0].items() if len(args) == 1 and isinstance(args[0], OrderedDict) else enumerate(args)
        for name, module in (*named, *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in private.children(self):
            raise ValueError(f"the name {name!r} is taken; give the module another")
        self.add_module(name, module)

    def __getitem__(self, idx: int | slice) -> nn.Module:
        if isinstance(idx, slice):
            return SparseSequential(OrderedDict(list(private.children(self).items())[idx]))
        return list(self)[idx]

    def __len__(self) -> int:
        return len(private.children(self))

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(private.children(self).values())

    def forward(self, input: Any) -> Any:
        pending = list(private.children(self).values())
        fuse = may_fuse() and not isinstance(input, Proxy)
        unseen = None  # the result of a fused layer, after which no client's code has run
        while pending:
            module: Any = pending.pop(0)
            if fuse and type(module) is SparseSequential and _only_runs_its_children(module):
                pending[:0] = private.children(module).values()
                continue
            if fuse and _is_plain_convolution(module):
                has_norm = pending and is_fixed_norm(pending[0], module.out_channels, _NORMS)
                norm = pending.pop(0) if has_norm else None
                relu = pending.pop(0) if pending and is_plain(pending[0], _RELUS) else None
                if unseen is not None:
                    unseen._is_unseen = True
                input = module._infer(input, norm, relu is not None)
                unseen = None if module.conv1x1 else input  # a 1x1x1 layer passes its indices on unchecked
                continue
            unseen = None
            if is_spconv_module(module) or not isinstance(input, SparseConvTensor):
                input = module(input)
            # Other processes wait in a synchronised batch norm, so it runs even with no rows.
            elif is_compiling() or input._indices.shape[0] or isinstance(module, nn.SyncBatchNorm):
                input = input.replace_feature(module(input.features))
        return input


def _only_runs_its_children(module: SparseSequential) -> bool:
    """Whether running a module's children is all that calling it would do."""
    return is_stock(module, SparseSequential) and not private.is_compiled(module)


def _is_plain_convolution(module: nn.Module) -> TypeGuard[SparseConvolution]:
    """Whether a module is one of our convolutions, with no hook, patch or activation of its own."""
    if not (isinstance(module, SparseConvolution) and is_stock(module, SparseConvolution)):
        return False
    return module.act_type.name == "None_"  # by name, since spconv has an enum of its own
