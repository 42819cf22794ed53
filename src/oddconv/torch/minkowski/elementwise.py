"""A batch norm or a ReLU that runs by itself in inference, on large features on a CPU.

Each is one pass over memory. PyTorch's modules write to a fresh allocation, whose page faults can take three times as
long as that pass. Here the same kernels write to the pool that the convolutions' results come from.
"""

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from oddconv.torch.engine import memory, private
from oddconv.torch.sparse_core.fusion import is_fixed_norm, is_plain, may_fuse

_LARGE = 4 << 20  # bytes of features, from which the checks below cost next to nothing


def apply(module: nn.Module, features: Tensor) -> Tensor:
    """`module(features)`, for any module and features [n, C]."""
    is_large = type(features) is Tensor and not is_dynamo_compiling() and features.nbytes >= _LARGE
    if is_large and _may_stand_in(module, features):
        if is_plain(module, (nn.ReLU,)) and not module.inplace:
            return torch.clamp_min(features, 0, out=memory.new_empty(features, features.shape))
        if is_fixed_norm(module, features.shape[1]):
            return _normalised(module, features)
    out: Tensor = module(features)
    return out


def _may_stand_in(module: nn.Module, features: Tensor) -> bool:
    """Whether nothing needs to see the module's own ops, and its result would be a contiguous CPU tensor of floats."""
    if not may_fuse() or private.watched() or private.is_compiled(module):
        return False
    return features.is_cpu and features.is_contiguous() and features.is_floating_point()


def _normalised(norm: nn.BatchNorm1d, features: Tensor) -> Tensor:
    """What a norm gives that only applies its running statistics."""
    vectors = norm.weight, norm.bias, norm.running_mean, norm.running_var
    if norm.running_var is None or any(each is not None and each.shape != features.shape[1:] for each in vectors):
        return norm.forward(features)  # it checks these, and the kernel does not
    out = memory.new_empty(features, features.shape)
    unused = norm.running_var.new_empty(0), norm.running_var.new_empty(0)  # for a batch's own statistics
    torch.native_batch_norm(features, *vectors, training=False, momentum=0.0, eps=norm.eps, out=(out, *unused))
    return out
