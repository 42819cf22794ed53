"""What changes in `torchvision.ops` once it has loaded."""

import functools
from collections.abc import Callable
from types import ModuleType

from torch import Tensor
from torch.fx import Proxy

from oddconv.base.checks import Ints
from oddconv.compat.changes import Changes
from oddconv.compat.recording import is_recorded
from oddconv.torch.engine import proxies
from oddconv.torch.foreign import torchvision


def patch_ops(ops: ModuleType, changes: Changes) -> None:
    """Replace `deform_conv2d`, both where clients import it and where `DeformConv2d` looks it up."""
    deform_conv2d = _stand_in_for(ops.deform_conv.deform_conv2d)
    for owner in (ops, ops.deform_conv):
        changes.set(owner, "deform_conv2d", deform_conv2d)


def _stand_in_for(original: Callable[..., Tensor]) -> Callable[..., Tensor | Proxy]:
    """A `deform_conv2d` that runs our kernels, or the original while a model is recorded.

    It has the original's name, so pickles and `torch.fx` graphs that hold it need only torchvision.
    """

    @functools.wraps(original)
    def deform_conv2d(
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = (1, 1),
        padding: Ints = (0, 0),
        dilation: Ints = (1, 1),
        mask: Tensor | None = None,
    ) -> Tensor | Proxy:
        args = input, offset, weight, bias, stride, padding, dilation, mask
        if (node := proxies.node_for(deform_conv2d, args, {})) is not None:
            return node
        return (original if is_recorded() else torchvision.deform_conv2d)(*args)

    vars(deform_conv2d)["__prepare_scriptable__"] = lambda: original
    return deform_conv2d
