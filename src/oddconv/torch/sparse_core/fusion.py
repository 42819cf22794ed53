"""When a container may hand a batch norm and a ReLU to the convolution before them, to run as one kernel."""

from typing import TypeGuard

import torch
from torch import nn
from torch.compiler import is_compiling

from oddconv.torch.engine import private
from oddconv.torch.engine.stock import is_stock
from oddconv.torch.sparse_core.norm import DistributedBatchNorm

NORMS = (nn.BatchNorm1d, DistributedBatchNorm, nn.SyncBatchNorm)


def may_fuse() -> bool:
    """Whether a convolution, its batch norm and its ReLU may run as one kernel.

    They may not while autograd, a tracer or a global hook needs to see each module's own call.
    """
    if is_compiling() or torch.is_grad_enabled() or private.tracing():
        return False
    return not (private.transformed() or private.all_are_hooked())


def is_plain(module: nn.Module, types: tuple[type, ...]) -> bool:
    """Whether a module is of exactly one of these types, with no hook or patch that would miss its call."""
    return type(module) in types and is_stock(module, type(module))


def is_fixed_norm(module: nn.Module, channels: int, types: tuple[type, ...] = NORMS) -> TypeGuard[nn.BatchNorm1d]:
    """Whether a module is a batch norm of this many channels that only applies its running statistics."""
    if type(module) not in types or module.training or not is_stock(module, type(module)):
        return False
    return private.buffers(module).get("running_mean") is not None and channels == module.num_features
