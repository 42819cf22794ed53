"""ResNet's two blocks. In inference, each convolution runs as one kernel with its norm, shortcut and ReLU."""

from torch import nn

from oddconv.torch.engine.stock import is_stock
from oddconv.torch.minkowski.activations import MinkowskiReLU
from oddconv.torch.minkowski.convolution import MinkowskiConvolution
from oddconv.torch.minkowski.features import may_wait
from oddconv.torch.minkowski.norm import MinkowskiBatchNorm, MinkowskiSyncBatchNorm
from oddconv.torch.minkowski.regions import PerAxis
from oddconv.torch.minkowski.tensors import SparseTensor


class ResidualBlock(nn.Module):
    relu: nn.Module
    downsample: nn.Module | None

    def _shortcut(self, x: SparseTensor) -> SparseTensor:
        out: SparseTensor = x if self.downsample is None else self.downsample(x)
        return out

    def _unit(
        self, conv: nn.Module, norm: nn.Module, x: SparseTensor, residual: SparseTensor | None = None
    ) -> SparseTensor:
        """Where no client's code comes between the three, the convolution waits without copying its weights."""
        relu = self.relu
        ours = type(norm) in (MinkowskiBatchNorm, MinkowskiSyncBatchNorm) and type(relu) is MinkowskiReLU
        ours = ours and may_wait() and is_stock(norm, MinkowskiBatchNorm) and is_stock(relu, MinkowskiReLU)
        if ours and isinstance(conv, MinkowskiConvolution) and is_stock(conv, MinkowskiConvolution):
            out = norm(conv._convolve(x, None, finishes_now=True))
        else:
            out = norm(conv(x))
        if residual is not None:
            out += residual
        rectified: SparseTensor = relu(out)
        return rectified


class BasicBlock(ResidualBlock):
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
        out = self._unit(self.conv1, self.norm1, x)
        return self._unit(self.conv2, self.norm2, out, self._shortcut(x))


class Bottleneck(ResidualBlock):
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
        out = self._unit(self.conv2, self.norm2, self._unit(self.conv1, self.norm1, x))
        return self._unit(self.conv3, self.norm3, out, self._shortcut(x))
