"""Small tensors and networks for MinkowskiEngine's interface."""

import torch
from torch import nn

from oddconv.torch import minkowski as ME
from oddconv.torch.minkowski.modules.resnet_block import BasicBlock, Bottleneck
from oddconv.torch.minkowski.modules.senet_block import SEBasicBlock
from tests.pytorch import nets


def line(values, **options):
    """One sample, axis and channel, from {position: value}."""
    coordinates = torch.tensor([(0, position) for position in values], dtype=torch.int32).reshape(-1, 2)
    return ME.SparseTensor(torch.tensor([*values.values()], dtype=torch.float32)[:, None], coordinates, **options)


def values(x):
    return dict(zip(x.C[:, 1].tolist(), x.F[:, 0].tolist(), strict=True))


def cloud(count=150, channels=4, seed=0, dtype=torch.float32):
    """Features and distinct coordinates, of which many are negative."""
    features, indices = nets.cloud(count, channels, seed=seed, dtype=dtype)
    return features, indices - torch.tensor([0, 4, 7, 3], dtype=torch.int32)


def with_statistics(net):
    for name, value in net.state_dict().items():
        if name.endswith(("running_mean", "running_var", "bn.weight", "bn.bias")):
            value.uniform_(0.2, 0.8)
    return net


def unit(convolution, relu=True):
    return nn.Sequential(convolution, ME.MinkowskiBatchNorm(convolution.out_channels), *[ME.MinkowskiReLU()] * relu)


class UNet(nn.Module):
    """Strided and transposed layers, a block with a strided shortcut, a channelwise layer and a concatenation."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = unit(ME.MinkowskiConvolution(4, 6, 3, dimension=3))
        shortcut = unit(ME.MinkowskiConvolution(6, 12, 1, 2, dimension=3), relu=False)
        self.down = BasicBlock(6, 12, stride=2, downsample=shortcut, dimension=3)
        self.up = unit(ME.MinkowskiConvolutionTranspose(12, 6, 2, 2, dimension=3))
        self.mix = ME.MinkowskiChannelwiseConvolution(12, 3, dimension=3)
        self.tail = ME.MinkowskiConvolution(12, 3, 1, bias=True, dimension=3)
        with_statistics(self)

    def forward(self, features, coordinates):
        fine = self.head(ME.SparseTensor(features, coordinates))
        return self.tail(self.mix(ME.cat(self.up(self.down(fine)), fine))).F


class Detector(nn.Module):
    """The rest: a field, norms by sample, every pooling, generated and pruned sites, a union and interpolation."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        cross = ME.KernelGenerator(3, 2, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
        self.stem = nn.Sequential(
            ME.MinkowskiConvolution(4, 8, kernel_generator=cross, dimension=3),
            ME.MinkowskiInstanceNorm(8),
            Bottleneck(8, 2, dimension=3),
        )
        self.deep = nn.Sequential(
            ME.MinkowskiMaxPooling(2, 2, dimension=3),
            SEBasicBlock(8, 8, reduction=2, D=3),
            ME.MinkowskiSumPooling(3, dimension=3),
            ME.MinkowskiGenerativeConvolutionTranspose(8, 8, 2, 2, dimension=3),
        )
        self.prune, self.spread = ME.MinkowskiPruning(), ME.MinkowskiPoolingTranspose(2, 2, dimension=3)
        with_statistics(self)

    def forward(self, features, coordinates):
        points = torch.cat([coordinates[:, :1], coordinates[:, 1:] * 0.75], 1)
        field = ME.TensorField(features, points)
        near = self.stem(field.sparse())
        far = self.deep(near)
        merged = near + self.prune(far, far.C[:, 1] % 4 == 0)
        return self.spread(merged).slice(field).F + merged.features_at_coordinates(points)
