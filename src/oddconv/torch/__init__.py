"""PyTorch functions and layers. The sparse ones are in `oddconv.torch.sparse` and `oddconv.torch.minkowski`."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("oddconv.torch needs PyTorch: pip install 'oddconv[torch]'", name="torch") from error

from oddconv.torch import boxes, points, sparse
from oddconv.torch.attention import deform_attention
from oddconv.torch.dcn import DCNv3, DCNv4
from oddconv.torch.functional import (
    deform_aggregate2d,
    deform_conv1d,
    deform_conv2d,
    deform_conv3d,
    depthwise_conv_transpose2d,
)
from oddconv.torch.layers import (
    DCN,
    DeformConv2d,
    DeformConv2dPack,
    DepthwiseConvTranspose2d,
    ModulatedDeformConv2dPack,
)
from oddconv.torch.swap import accelerate

__all__ = [
    "DCN",
    "DCNv3",
    "DCNv4",
    "DeformConv2d",
    "DeformConv2dPack",
    "DepthwiseConvTranspose2d",
    "ModulatedDeformConv2dPack",
    "accelerate",
    "boxes",
    "deform_aggregate2d",
    "deform_attention",
    "deform_conv1d",
    "deform_conv2d",
    "deform_conv3d",
    "depthwise_conv_transpose2d",
    "points",
    "sparse",
]
