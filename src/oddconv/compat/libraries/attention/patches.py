"""The patch of the attention that Grounding DINO and mmcv compute with `grid_sample` for CPU tensors."""

import functools
from types import ModuleType

from torch import Tensor
from torch.fx import Proxy

from oddconv.compat.changes import Changes
from oddconv.compat.recording import is_recorded
from oddconv.torch.foreign import attention

_FUNCTION = "multi_scale_deformable_attn_pytorch"


def patch_attention(module: ModuleType, changes: Changes) -> None:
    """Replace the module's function with one that runs our kernels, or the original while a model is recorded."""
    original = getattr(module, _FUNCTION)

    @functools.wraps(original)
    def attend(
        value: Tensor, value_spatial_shapes: Tensor, sampling_locations: Tensor, attention_weights: Tensor
    ) -> Tensor:
        recorded = isinstance(value, Proxy) or is_recorded()
        function = original if recorded else attention.multi_scale_deformable_attention
        return function(value, value_spatial_shapes, sampling_locations, attention_weights)

    changes.set(module, _FUNCTION, attend)
