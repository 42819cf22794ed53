"""The functions that take the place of mmcv's deformable convolutions.

They run our kernels. `torch.fx` records each as one node, and the TorchScript exporter to ONNX finds mmcv's `symbolic`.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oddconv.torch.engine import private, proxies
from oddconv.torch.foreign import mmcv


def _stand_in_for(ours: Callable[..., Tensor], module: str, name: str) -> Callable[..., Any]:
    """Wrap `ours` to take the place of the autograd function `name` in mmcv's `module`."""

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


mmcv_deform_conv2d = _stand_in_for(mmcv.mmcv_deform_conv2d, "mmcv.ops.deform_conv", "DeformConv2dFunction")
mmcv_modulated_deform_conv2d = _stand_in_for(
    mmcv.mmcv_modulated_deform_conv2d, "mmcv.ops.modulated_deform_conv", "ModulatedDeformConv2dFunction"
)
