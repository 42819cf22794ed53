"""The functions that take the place of torchvision's and mmcv's.

They run our kernels, but whatever records a model gets what it got before `install`: its file then loads, and its
ONNX symbolics apply, as they did.
"""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Proxy

from oddconv.base.checks import Ints
from oddconv.torch.engine import private, proxies
from oddconv.torch.foreign import attention, mmcv, torchvision


@private.constant
def _is_exporting() -> bool:
    """`torch.compiler.is_exporting` is missing from older versions, and in some is true under `torch.compile` too."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith(("torch.export", "torch.onnx")) for module in modules)


def for_torchvision(original: Callable[..., Tensor]) -> Callable[..., Any]:
    """It has the original's name, so pickles and `torch.fx` graphs that hold it need only torchvision."""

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
        recorded = _is_exporting() if is_compiling() else private.tracing()
        return (original if recorded else torchvision.deform_conv2d)(*args)

    vars(deform_conv2d)["__prepare_scriptable__"] = lambda: original
    return deform_conv2d


def for_attention(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def attend(
        value: Tensor, value_spatial_shapes: Tensor, sampling_locations: Tensor, attention_weights: Tensor
    ) -> Tensor:
        recorded = isinstance(value, Proxy) or (_is_exporting() if is_compiling() else private.tracing())
        function = original if recorded else attention.multi_scale_deformable_attention
        return function(value, value_spatial_shapes, sampling_locations, attention_weights)

    return attend


def _for_mmcv(ours: Callable[..., Tensor], module: str, name: str) -> Callable[..., Any]:
    """`name` is that of the autograd function in mmcv's `module`, whose `symbolic` the old ONNX exporter asks for."""

    @functools.wraps(ours, assigned=("__name__", "__qualname__", "__doc__"))
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if (node := proxies.node_for(stand_in, args, kwargs)) is not None:
            return node
        if is_compiling() or not (private.tracing() and torch.onnx.is_in_onnx_export()):
            return ours(*args, **kwargs)
        # The tracer must see the result being made, hence the copy. The symbolic then replaces all of `forward`.
        members = {
            "__module__": module,
            "forward": staticmethod(lambda ctx, *values: private.unrecorded(ours, *values).clone()),
            "symbolic": staticmethod(getattr(sys.modules[module], name).symbolic),
        }
        function: Any = type(name, (torch.autograd.Function,), members)
        call = inspect.signature(ours).bind(*args, **kwargs)
        call.apply_defaults()
        return function.apply(*call.args)

    return stand_in


mmcv_deform_conv2d = _for_mmcv(mmcv.mmcv_deform_conv2d, "mmcv.ops.deform_conv", "DeformConv2dFunction")
mmcv_modulated_deform_conv2d = _for_mmcv(
    mmcv.mmcv_modulated_deform_conv2d, "mmcv.ops.modulated_deform_conv", "ModulatedDeformConv2dFunction"
)
