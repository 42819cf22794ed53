"""PyTorch's modules, applied to a tensor's features. Each takes the arguments of the module that it wraps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from oddconv.torch.minkowski import elementwise
from oddconv.torch.minkowski.base import Same, check_tensor
from oddconv.torch.minkowski.layer import MinkowskiModuleBase
from oddconv.torch.minkowski.reductions import widened


class MinkowskiLinear(nn.Module):
    """`torch.nn.Linear` on a tensor's features: [n, in_features] to [n, out_features], on the same sites.

    >>> import torch
    >>> from oddconv.torch import minkowski as ME
    >>> coordinates = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, -2, 2, 2]], dtype=torch.int32)
    >>> x = ME.SparseTensor(torch.ones(3, 4), coordinates)
    >>> ME.MinkowskiReLU()(ME.MinkowskiLinear(4, 8)(x)).F.shape
    torch.Size([3, 8])
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Same) -> Same:
        check_tensor(self, input)
        return input._with(self.linear(input.features))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """`coef * sin(features @ kernel + bias)`: features [n, in_channel] to [n, out_channel]."""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel = in_channel
        self.out_channel = out_channel
        self.kernel = nn.Parameter(torch.rand(in_channel, out_channel))
        self.bias = nn.Parameter(torch.rand(1, out_channel))
        self.coef = nn.Parameter(torch.rand(1, out_channel))

    def forward(self, input: Same) -> Same:
        check_tensor(self, input)
        features = input.features
        with torch.autocast(features.device.type, enabled=False):  # a half type is too coarse for a large angle
            angles = torch.addmm(widened(self.bias), widened(features), widened(self.kernel))
        return input._with((self.coef * angles.sin()).to(self.coef.dtype))


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """Applies a `MODULE`, built with this layer's arguments, to a tensor's features."""

    MODULE: Callable[..., nn.Module]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = type(self).MODULE(*args, **kwargs)

    def forward(self, input: Same) -> Same:
        check_tensor(self, input)
        return input._with(elementwise.apply(self.module, input._features))


class MinkowskiReLU(MinkowskiNonlinearityBase):
    """`torch.nn.ReLU` on a tensor's features [n, C]."""

    MODULE = nn.ReLU

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace)


class MinkowskiELU(MinkowskiNonlinearityBase):
    """`torch.nn.ELU` on a tensor's features [n, C]."""

    MODULE = nn.ELU


class MinkowskiHardshrink(MinkowskiNonlinearityBase):
    """`torch.nn.Hardshrink` on a tensor's features [n, C]."""

    MODULE = nn.Hardshrink


class MinkowskiHardsigmoid(MinkowskiNonlinearityBase):
    """`torch.nn.Hardsigmoid` on a tensor's features [n, C]."""

    MODULE = nn.Hardsigmoid


class MinkowskiHardtanh(MinkowskiNonlinearityBase):
    """`torch.nn.Hardtanh` on a tensor's features [n, C]."""

    MODULE = nn.Hardtanh


class MinkowskiHardswish(MinkowskiNonlinearityBase):
    """`torch.nn.Hardswish` on a tensor's features [n, C]."""

    MODULE = nn.Hardswish


class MinkowskiLeakyReLU(MinkowskiNonlinearityBase):
    """`torch.nn.LeakyReLU` on a tensor's features [n, C]."""

    MODULE = nn.LeakyReLU


class MinkowskiLogSigmoid(MinkowskiNonlinearityBase):
    """`torch.nn.LogSigmoid` on a tensor's features [n, C]."""

    MODULE = nn.LogSigmoid


class MinkowskiPReLU(MinkowskiNonlinearityBase):
    """`torch.nn.PReLU` on a tensor's features [n, C]."""

    MODULE = nn.PReLU


class MinkowskiReLU6(MinkowskiNonlinearityBase):
    """`torch.nn.ReLU6` on a tensor's features [n, C]."""

    MODULE = nn.ReLU6


class MinkowskiRReLU(MinkowskiNonlinearityBase):
    """`torch.nn.RReLU` on a tensor's features [n, C]."""

    MODULE = nn.RReLU


class MinkowskiSELU(MinkowskiNonlinearityBase):
    """`torch.nn.SELU` on a tensor's features [n, C]."""

    MODULE = nn.SELU


class MinkowskiCELU(MinkowskiNonlinearityBase):
    """`torch.nn.CELU` on a tensor's features [n, C]."""

    MODULE = nn.CELU


class MinkowskiGELU(MinkowskiNonlinearityBase):
    """`torch.nn.GELU` on a tensor's features [n, C]."""

    MODULE = nn.GELU


class MinkowskiSigmoid(MinkowskiNonlinearityBase):
    """`torch.nn.Sigmoid` on a tensor's features [n, C]."""

    MODULE = nn.Sigmoid


class MinkowskiSiLU(MinkowskiNonlinearityBase):
    """`torch.nn.SiLU` on a tensor's features [n, C]."""

    MODULE = nn.SiLU


class MinkowskiSoftplus(MinkowskiNonlinearityBase):
    """`torch.nn.Softplus` on a tensor's features [n, C]."""

    MODULE = nn.Softplus


class MinkowskiSoftshrink(MinkowskiNonlinearityBase):
    """`torch.nn.Softshrink` on a tensor's features [n, C]."""

    MODULE = nn.Softshrink


class MinkowskiSoftsign(MinkowskiNonlinearityBase):
    """`torch.nn.Softsign` on a tensor's features [n, C]."""

    MODULE = nn.Softsign


class MinkowskiTanh(MinkowskiNonlinearityBase):
    """`torch.nn.Tanh` on a tensor's features [n, C]."""

    MODULE = nn.Tanh


class MinkowskiTanhshrink(MinkowskiNonlinearityBase):
    """`torch.nn.Tanhshrink` on a tensor's features [n, C]."""

    MODULE = nn.Tanhshrink


class MinkowskiThreshold(MinkowskiNonlinearityBase):
    """`torch.nn.Threshold` on a tensor's features [n, C]."""

    MODULE = nn.Threshold


class MinkowskiSoftmin(MinkowskiNonlinearityBase):
    """`torch.nn.Softmin` on a tensor's features [n, C]."""

    MODULE = nn.Softmin


class MinkowskiSoftmax(MinkowskiNonlinearityBase):
    """`torch.nn.Softmax` on a tensor's features [n, C]."""

    MODULE = nn.Softmax


class MinkowskiLogSoftmax(MinkowskiNonlinearityBase):
    """`torch.nn.LogSoftmax` on a tensor's features [n, C]."""

    MODULE = nn.LogSoftmax


class MinkowskiDropout(MinkowskiNonlinearityBase):
    """`torch.nn.Dropout` on a tensor's features [n, C]."""

    MODULE = nn.Dropout


class MinkowskiAlphaDropout(MinkowskiNonlinearityBase):
    """`torch.nn.AlphaDropout` on a tensor's features [n, C]."""

    MODULE = nn.AlphaDropout
