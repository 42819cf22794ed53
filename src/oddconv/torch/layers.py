"""Deformable and depthwise transposed layers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from oddconv.base.checks import Ints, per_axis
from oddconv.ops.sampling import Border
from oddconv.torch.engine import private
from oddconv.torch.functional import deform_conv, depthwise_conv_transpose2d


def check_groups(in_channels: int, out_channels: int, groups: int) -> None:
    if min(in_channels, out_channels, groups) < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"in_channels={in_channels} and out_channels={out_channels} must be positive multiples of groups={groups}"
        )


class _Deformable(nn.Module):
    _border: Border = "zeros"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_groups(in_channels, out_channels, groups)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.kernel_size = per_axis("kernel_size", kernel_size, 2, 1)
        self.stride = per_axis("stride", stride, 2, 1)
        self.padding = per_axis("padding", padding, 2, 0)
        self.dilation = per_axis("dilation", dilation, 2, 1)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.weight, self.bias)

    def _convolve(self, x: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        weight, bias = private.tensors(self, "weight", "bias")
        return deform_conv(
            x,
            offset,
            weight,
            bias,
            mask,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            border=self._border,
        )

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        options = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}, bias={self.bias is not None}"


def initialise(weight: Tensor, bias: Tensor | None) -> None:
    """PyTorch's default for convolutions, for a weight whose first axis is the output channels."""
    bound = 1 / math.sqrt(math.prod(weight.shape[1:]))
    for parameter in (weight, bias):
        if parameter is not None:
            nn.init.uniform_(parameter, -bound, bound)


class DeformConv2d(_Deformable):
    """A deformable convolution whose caller supplies the offsets, as `torchvision.ops.DeformConv2d`.

    The arguments are those of `nn.Conv2d`. `forward` takes `input` [N, in_channels, H, W], `offset` [N, G * kh * kw *
    2, oH, oW] with (dy, dx) for each tap and, for DCNv2, `mask` [N, G * kh * kw, oH, oW]. It returns [N, out_channels,
    oH, oW].

    >>> import torch
    >>> import oddconv.torch
    >>> layer = oddconv.torch.DeformConv2d(4, 8, 3, padding=1)
    >>> layer(torch.ones(1, 4, 5, 5), torch.zeros(1, 18, 5, 5)).shape
    torch.Size([1, 8, 5, 5])
    """

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._convolve(input, offset, mask)


def split_prediction(prediction: Tensor) -> tuple[Tensor, Tensor]:
    """The offset and the mask of a modulated layer, from the output of its offset branch."""
    offset, logits = prediction.split([prediction.shape[1] // 3 * 2, prediction.shape[1] // 3], 1)
    return offset, logits.sigmoid()


class _Pack(_Deformable):
    """A deformable layer with a convolution of its own that predicts the offsets, zero at the start."""

    _version = 2
    _border = "open"
    _branch = "conv_offset"
    _modulated = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool | None = None,
        **factory: Any,
    ) -> None:
        bias = self._modulated if bias is None else bias
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, **factory)
        if deform_groups < 1 or in_channels % deform_groups:
            raise ValueError(f"deform_groups={deform_groups} must divide in_channels={in_channels}")
        self.deform_groups = deform_groups
        predicted = deform_groups * math.prod(self.kernel_size) * (3 if self._modulated else 2)
        window: Any = self.kernel_size, self.stride, self.padding, self.dilation
        self.add_module(self._branch, nn.Conv2d(in_channels, predicted, *window, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.weight, None)
        for name, parameter in self.named_parameters():
            if name != "weight":
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        prediction = getattr(self, self._branch)(x)
        return self._convolve(x, *(split_prediction(prediction) if self._modulated else (prediction, None)))


class DeformConv2dPack(_Pack):
    """mmcv's DCNv1 layer: a deformable convolution that predicts its own offsets, with `conv_offset`.

    It maps [N, in_channels, H, W] to [N, out_channels, oH, oW]. The arguments are those of `nn.Conv2d`, and each of the
    `deform_groups` groups of input channels has offsets of its own. The offsets start at zero, and by default there is
    no bias.

    >>> import torch
    >>> import oddconv.torch
    >>> oddconv.torch.DeformConv2dPack(4, 8, 3, padding=1)(torch.ones(1, 4, 5, 5)).shape
    torch.Size([1, 8, 5, 5])
    """

    _modulated = False


class ModulatedDeformConv2dPack(_Pack):
    """mmcv's DCNv2 layer: a deformable convolution that predicts its own offsets and mask, with `conv_offset`.

    It maps [N, in_channels, H, W] to [N, out_channels, oH, oW]. The arguments are those of `nn.Conv2d`, and each of the
    `deform_groups` groups of input channels has offsets of its own. The offsets start at zero, and the mask at 0.5.

    >>> import torch
    >>> import oddconv.torch
    >>> oddconv.torch.ModulatedDeformConv2dPack(4, 8, 3, padding=1)(torch.ones(1, 4, 5, 5)).shape
    torch.Size([1, 8, 5, 5])
    """


class DCN(_Pack):
    """CenterNet's DCNv2 layer: `ModulatedDeformConv2dPack` with its branch named `conv_offset_mask`.

    It maps [N, in_channels, H, W] to [N, out_channels, oH, oW]. Each of the `deformable_groups` groups of input
    channels has offsets of its own.

    >>> import torch
    >>> import oddconv.torch
    >>> oddconv.torch.DCN(4, 8, 3, stride=1, padding=1)(torch.ones(1, 4, 5, 5)).shape
    torch.Size([1, 8, 5, 5])
    """

    _branch = "conv_offset_mask"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints,
        padding: Ints,
        dilation: Ints = 1,
        deformable_groups: int = 1,
        **factory: Any,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *window, deform_groups=deformable_groups, **factory)


class DepthwiseConvTranspose2d(nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` with `groups` equal to `in_channels`, which is its default here.

    It upsamples [N, in_channels, H, W] to [N, out_channels, oH, oW], each channel on its own. `out_channels` is a
    multiple of `in_channels`.

    >>> import torch
    >>> import oddconv.torch
    >>> oddconv.torch.DepthwiseConvTranspose2d(4, 4, 2, stride=2)(torch.ones(1, 4, 3, 3)).shape
    torch.Size([1, 4, 6, 6])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if groups not in (None, in_channels):
            raise ValueError(f"groups must equal in_channels={in_channels}, got {groups}; use nn.ConvTranspose2d")
        window = kernel_size, stride, padding, output_padding
        super().__init__(in_channels, out_channels, *window, in_channels, *args, **kwargs)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        out = depthwise_conv_transpose2d(
            input[None] if input.dim() == 3 else input,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,  # type: ignore[arg-type]
            output_padding=private.output_padding(self, input, output_size) if output_size else self.output_padding,
            dilation=self.dilation,
        )
        return out[0] if input.dim() == 3 else out
