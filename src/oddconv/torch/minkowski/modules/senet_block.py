"""The residual blocks with squeeze and excitation."""

from torch import nn

from oddconv.torch.minkowski.activations import MinkowskiLinear, MinkowskiReLU, MinkowskiSigmoid
from oddconv.torch.minkowski.modules.resnet_block import BasicBlock, Bottleneck, run_unit
from oddconv.torch.minkowski.pooling import MinkowskiBroadcastMultiplication, MinkowskiGlobalPooling
from oddconv.torch.minkowski.regions import PerAxis
from oddconv.torch.minkowski.tensors import SparseTensor


class SELayer(nn.Module):
    """Scales each sample's channels by a function of their means. It works in any dimension `D`."""

    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        squeeze = MinkowskiLinear(channel, channel // reduction), MinkowskiReLU(inplace=True)
        self.fc = nn.Sequential(*squeeze, MinkowskiLinear(channel // reduction, channel), MinkowskiSigmoid())
        self.pooling = MinkowskiGlobalPooling()
        self.broadcast_mul = MinkowskiBroadcastMultiplication()

    def forward(self, x: SparseTensor) -> SparseTensor:
        out: SparseTensor = self.broadcast_mul(x, self.fc(self.pooling(x)))
        return out


class SEBasicBlock(BasicBlock):
    """A `BasicBlock` with an `SELayer` before the shortcut is added."""

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        downsample: nn.Module | None = None,
        reduction: int = 16,
        D: int = -1,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes, reduction)

    def forward(self, x: SparseTensor) -> SparseTensor:
        out = run_unit(self.conv1, self.norm1, self.relu, x)
        out = self.se(run_unit(self.conv2, self.norm2, None, out))
        out += self._shortcut(x)
        rectified: SparseTensor = self.relu(out)
        return rectified


class SEBottleneck(Bottleneck):
    """A `Bottleneck` with an `SELayer` before the shortcut is added."""

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        downsample: nn.Module | None = None,
        D: int = 3,
        reduction: int = 16,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes * self.expansion, reduction)

    def forward(self, x: SparseTensor) -> SparseTensor:
        out = run_unit(self.conv1, self.norm1, self.relu, x)
        out = run_unit(self.conv2, self.norm2, self.relu, out)
        out = self.se(run_unit(self.conv3, self.norm3, None, out))
        out += self._shortcut(x)
        rectified: SparseTensor = self.relu(out)
        return rectified
