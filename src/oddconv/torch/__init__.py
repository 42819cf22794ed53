"""PyTorch functions and layers. The sparse ones are in `oddconv.torch.sparse`."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("oddconv.torch needs PyTorch: pip install 'oddconv[torch]'", name="torch") from error

from oddconv.torch.functional import (
    deform_aggregate2d,
    deform_conv1d,
    deform_conv2d,
    deform_conv3d,
    depthwise_conv_transpose2d,
)

__all__ = [
    "deform_aggregate2d",
    "deform_conv1d",
    "deform_conv2d",
    "deform_conv3d",
    "depthwise_conv_transpose2d",
]
