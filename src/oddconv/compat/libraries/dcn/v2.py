"""The module `dcn_v2` of the original DCNv2, as CenterNet and its descendants import it."""

from typing import NoReturn

from torch import Tensor, nn

from oddconv.base.checks import Ints
from oddconv.torch.foreign import mmcv
from oddconv.torch.layers import DCN

__all__ = ["DCN", "DCNPooling", "DCNv2", "DCNv2Pooling", "dcn_v2_conv", "dcn_v2_pooling"]


def dcn_v2_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    deformable_groups: int,
) -> Tensor:
    """A modulated deformable convolution, with the numbers of mmcv's."""
    return mmcv.mmcv_modulated_deform_conv2d(
        input, offset, mask, weight, bias, stride, padding, dilation, deform_groups=deformable_groups
    )


class DCNv2(nn.Module):
    """A modulated deformable convolution whose caller gives the offsets and the mask, which `DCN` predicts."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints,
        padding: Ints,
        dilation: Ints = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__()
        whole = DCN(in_channels, out_channels, kernel_size, stride, padding, dilation, deformable_groups)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = whole.kernel_size
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.deformable_groups = deformable_groups
        self.weight = whole.weight
        self.bias = whole.bias

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        assert self.bias is not None
        window = self.stride, self.padding, self.dilation
        return dcn_v2_conv(input, offset, mask, self.weight, self.bias, *window, self.deformable_groups)


def dcn_v2_pooling(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("DCNv2's position-sensitive pooling (DCNPooling, DCNv2Pooling) is not part of oddconv")


class DCNv2Pooling(nn.Module):
    def __init__(self, *args: object, **kwargs: object) -> None:
        dcn_v2_pooling()


class DCNPooling(DCNv2Pooling):
    pass
