"""ResNet's two blocks. In inference, each convolution runs as one kernel with its norm, shortcut and ReLU."""

from torch import nn

from oddconv.torch.engine import private
from oddconv.torch.engine.stock import is_stock
from oddconv.torch.minkowski.activations import MinkowskiReLU
from oddconv.torch.minkowski.convolution import MinkowskiConvolution
from oddconv.torch.minkowski.norm import MinkowskiBatchNorm, MinkowskiSyncBatchNorm
from oddconv.torch.minkowski.regions import PerAxis
from oddconv.torch.minkowski.tensors import SparseTensor
from oddconv.torch.sparse_core.fusion import is_fixed_norm, is_plain, may_fuse


def run_unit(
    conv: nn.Module, norm: nn.Module, relu: nn.Module | None, x: SparseTensor, residual: SparseTensor | None = None
) -> SparseTensor:
    """`relu(norm(conv(x)) + residual)`: as one kernel in inference, unless a client has hooked or patched a module."""
    if may_fuse() and isinstance(conv, MinkowskiConvolution) and is_stock(conv, MinkowskiConvolution):
        bn = _fixed_norm_in(norm, conv.out_channels)
        if bn is not None and (relu is None or _is_plain_relu(relu)):
            return conv._convolve(x, None, True, bn, relu is not None, residual)
    out: SparseTensor = norm(conv(x))
    if residual is not None:
        out += residual
    return out if relu is None else relu(out)


def _fixed_norm_in(norm: nn.Module, channels: int) -> nn.BatchNorm1d | None:
    """The batch norm that a module wraps, if calling the module would only apply its running statistics."""
    if type(norm) not in (MinkowskiBatchNorm, MinkowskiSyncBatchNorm) or not is_stock(norm, MinkowskiBatchNorm):
        return None
    bn: nn.BatchNorm1d = private.children(norm)["bn"]
    return bn if is_fixed_norm(bn, channels) else None


def _is_plain_relu(relu: nn.Module) -> bool:
    return is_plain(relu, (MinkowskiReLU,)) and is_plain(private.children(relu)["module"], (nn.ReLU,))


class ResidualBlock(nn.Module):
    """The base of both blocks. `downsample`, if given, brings the input to the output's sites and channels."""

    relu: nn.Module
    downsample: nn.Module | None

    def _shortcut(self, x: SparseTensor) -> SparseTensor:
        downsample = self.downsample
        if downsample is None:
            return x
        if may_fuse() and is_plain(downsample, (nn.Sequential,)) and not private.is_compiled(downsample):
            layers = list(private.children(downsample).values())
            if len(layers) == 2:
                return run_unit(layers[0], layers[1], None, x)
        out: SparseTensor = downsample(x)
        return out


class BasicBlock(ResidualBlock):
    """ResNet's block of two 3x3x3 convolutions and a shortcut: features [n, inplanes] to [m, planes].

    If the stride or the width changes, `downsample` must bring the input to the output's sites and channels.

    >>> import torch
    >>> x = SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]], dtype=torch.int32))
    >>> BasicBlock(4, 4, dimension=3)(x).F.shape
    torch.Size([2, 4])
    """

    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        self.conv1 = MinkowskiConvolution(inplanes, planes, 3, stride=stride, dilation=dilation, dimension=dimension)
        self.norm1 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv2 = MinkowskiConvolution(planes, planes, 3, dilation=dilation, dimension=dimension)
        self.norm2 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> SparseTensor:
        out = run_unit(self.conv1, self.norm1, self.relu, x)
        return run_unit(self.conv2, self.norm2, self.relu, out, self._shortcut(x))


class Bottleneck(ResidualBlock):
    """ResNet's block of kernels 1, 3 and 1, and a shortcut: features [n, inplanes] to [m, 4 * planes]."""

    expansion = 4

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        self.conv1 = MinkowskiConvolution(inplanes, planes, 1, dimension=dimension)
        self.norm1 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv2 = MinkowskiConvolution(planes, planes, 3, stride=stride, dilation=dilation, dimension=dimension)
        self.norm2 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv3 = MinkowskiConvolution(planes, planes * self.expansion, 1, dimension=dimension)
        self.norm3 = MinkowskiBatchNorm(planes * self.expansion, momentum=bn_momentum)
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> SparseTensor:
        out = run_unit(self.conv1, self.norm1, self.relu, x)
        out = run_unit(self.conv2, self.norm2, self.relu, out)
        return run_unit(self.conv3, self.norm3, self.relu, out, self._shortcut(x))
