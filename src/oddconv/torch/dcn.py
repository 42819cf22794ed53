"""DCNv3 and DCNv4, with the arguments and checkpoints of their authors' modules. Both take channels last."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddconv.base.checks import per_axis
from oddconv.torch.functional import aggregate
from oddconv.torch.layers import check_groups

_ACTIVATIONS = {"GELU": nn.GELU, "ReLU": nn.ReLU, "SiLU": nn.SiLU}


class _Aggregating(nn.Module):
    """The window, and the learnt blend of the samples with the centre pixel, that the two versions share."""

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        stride: int,
        pad: int,
        dilation: int,
        group: int,
        offset_scale: float,
        center_feature_scale: bool,
        remove_center: bool,
    ) -> None:
        super().__init__()
        check_groups(channels, channels, group)
        (self.kernel_size,) = per_axis("kernel_size", kernel_size, 1, 1)
        if stride != 1 or 2 * pad != dilation * (kernel_size - 1):
            raise ValueError(
                "the offsets are predicted at the input's size, so stride must be 1 and pad must keep that size; "
                f"got stride={stride} and pad={pad} with kernel_size={kernel_size} and dilation={dilation}"
            )
        self.channels = channels
        self.stride = stride
        self.pad = pad
        self.dilation = dilation
        self.group = group
        self.offset_scale = offset_scale
        self.remove_center = bool(remove_center)
        self.points = kernel_size**2 - self.remove_center
        self.center_feature_scale = center_feature_scale
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(group))

    def _aggregate(self, *operands: Tensor) -> Tensor:
        x, offset, mask = (operand.permute(0, 3, 1, 2) for operand in operands)
        return aggregate(
            x,
            offset,
            mask,
            kernel_size=self.kernel_size,
            stride=1,
            padding=self.pad,
            dilation=self.dilation,
            offset_scale=self.offset_scale,
            remove_center=self.remove_center,
            border="open",
        ).permute(0, 2, 3, 1)

    def _blend(self, samples: Tensor, centre: Tensor, query: Tensor) -> Tensor:
        if not self.center_feature_scale:
            return samples
        logits = functional.linear(query, self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias)
        share = logits.sigmoid().repeat_interleave(self.channels // self.group, -1)
        return samples * (1 - share) + centre * share


def _depthwise(channels: int, kernel_size: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, kernel_size, padding=(kernel_size - 1) // 2, groups=channels)


def _initialise(predictors: list[nn.Linear], projections: list[nn.Linear]) -> None:
    for linear in predictors + projections:
        (nn.init.zeros_ if linear in predictors else nn.init.xavier_uniform_)(linear.weight)
        if linear.bias is not None:
            nn.init.zeros_(linear.bias)


class _ChannelsToEnd(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1)


class DCNv3(_Aggregating):
    """InternImage's deformable layer, from channels-last images [N, H, W, C] to the same shape.

    Args:
        channels: C.
        kernel_size: The side of the window of sampling points.
        stride: Must be 1.
        pad: Must keep the size: dilation * (kernel_size - 1) / 2.
        dilation: The spacing of the points.
        group: The number of channel groups, each with offsets and weights of its own.
        offset_scale: Stretches the window and the offsets about its centre.
        center_feature_scale: Whether to learn a blend of the result with the centre pixel.
        remove_center: Whether to leave out the window's central point.
        dw_kernel_size: That of the depthwise convolution before the offsets' prediction; by default `kernel_size`.
        act_layer: The activation after it: "GELU", "ReLU" or "SiLU".
        norm_layer: The norm after it: "LN" or "BN".

    >>> import torch
    >>> import oddconv.torch
    >>> oddconv.torch.DCNv3(channels=8, group=2)(torch.ones(1, 5, 5, 8)).shape
    torch.Size([1, 5, 5, 8])
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        dw_kernel_size: int | None = None,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        act_layer: str = "GELU",
        norm_layer: str = "LN",
        center_feature_scale: bool = False,
        remove_center: bool = False,
    ) -> None:
        window = kernel_size, stride, pad, dilation
        super().__init__(channels, *window, group, offset_scale, center_feature_scale, remove_center)
        if act_layer not in _ACTIVATIONS:
            raise ValueError(f"act_layer must be one of {list(_ACTIVATIONS)}, got {act_layer!r}")
        if norm_layer == "LN":
            norm = nn.Sequential(_ChannelsToEnd(), nn.LayerNorm(channels, eps=1e-6))
        elif norm_layer == "BN":
            norm = nn.Sequential(nn.BatchNorm2d(channels), _ChannelsToEnd())
        else:
            raise ValueError(f"norm_layer must be 'LN' or 'BN', got {norm_layer!r}")
        self.dw_conv = nn.Sequential(
            _depthwise(channels, dw_kernel_size or kernel_size), norm, _ACTIVATIONS[act_layer]()
        )
        self.offset = nn.Linear(channels, group * self.points * 2)
        self.mask = nn.Linear(channels, group * self.points)
        self.input_proj = nn.Linear(channels, channels)
        self.output_proj = nn.Linear(channels, channels)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        _initialise([self.offset, self.mask], [self.input_proj, self.output_proj])

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 4 or input.shape[3] != self.channels:
            raise ValueError(f"input must have shape (N, H, W, {self.channels}), got {tuple(input.shape)}")
        values = self.input_proj(input)
        query = self.dw_conv(input.permute(0, 3, 1, 2))
        mask = self.mask(query).unflatten(-1, (self.group, self.points)).softmax(-1).flatten(-2)
        out: Tensor = self.output_proj(self._blend(self._aggregate(values, self.offset(query), mask), values, query))
        return out


class DCNv4(_Aggregating):
    """FlashInternImage's deformable layer, from flattened images [N, H * W, C] to the same shape.

    `forward` takes (H, W) as `shape`; the default is a square.

    Args:
        channels: C.
        kernel_size: The side of the window of sampling points.
        stride: Must be 1.
        pad: Must keep the size: dilation * (kernel_size - 1) / 2.
        dilation: The spacing of the points.
        group: The number of channel groups, each with offsets and weights of its own.
        offset_scale: Stretches the window and the offsets about its centre.
        center_feature_scale: Whether to learn a blend of the result with the centre pixel.
        remove_center: Whether to leave out the window's central point.
        dw_kernel_size: That of a depthwise convolution before the offsets' prediction; by default there is none.
        output_bias: Whether the output projection has a bias.
        without_pointwise: Whether to leave out the value and output projections.

    >>> import torch
    >>> import oddconv.torch
    >>> oddconv.torch.DCNv4(channels=8, group=2)(torch.ones(1, 15, 8), shape=(3, 5)).shape
    torch.Size([1, 15, 8])
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
    ) -> None:
        window = kernel_size, stride, pad, dilation
        super().__init__(channels, *window, group, offset_scale, center_feature_scale, remove_center)
        self.offset_mask_dw = None if dw_kernel_size is None else _depthwise(channels, dw_kernel_size)
        # Checkpoints pad the prediction to a multiple of eight channels.
        self.offset_mask = nn.Linear(channels, math.ceil(group * self.points * 3 / 8) * 8)
        self.value_proj = nn.Identity() if without_pointwise else nn.Linear(channels, channels)
        self.output_proj = nn.Identity() if without_pointwise else nn.Linear(channels, channels, bias=output_bias)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        _initialise([self.offset_mask], [m for m in (self.value_proj, self.output_proj) if isinstance(m, nn.Linear)])

    def forward(self, input: Tensor, shape: tuple[int, int] | None = None) -> Tensor:
        if input.dim() != 3 or input.shape[2] != self.channels:
            raise ValueError(f"input must have shape (N, H * W, {self.channels}), got {tuple(input.shape)}")
        height, width = (int(input.shape[1] ** 0.5),) * 2 if shape is None else shape
        if height * width != input.shape[1]:
            raise ValueError(f"shape {(height, width)} does not have the input's {input.shape[1]} pixels; pass (H, W)")
        query = image = input.unflatten(1, (height, width))
        if self.offset_mask_dw is not None:
            query = self.offset_mask_dw(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        by_group = self.offset_mask(query)[..., : self.group * self.points * 3].unflatten(-1, (self.group, -1))
        offset, mask = by_group.split([2 * self.points, self.points], -1)
        values = self.value_proj(image)
        samples = self._aggregate(values, offset.flatten(-2), mask.flatten(-2))
        out: Tensor = self.output_proj(self._blend(samples, values, samples).flatten(1, 2))
        return out
