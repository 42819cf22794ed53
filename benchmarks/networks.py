"""Two well-known networks, with random weights. Each takes the library whose layers it is built from."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn


def voxel_backbone(spconv: ModuleType) -> Any:
    """The sparse encoder of SECOND, in the layout of OpenPCDet's VoxelBackBone8x."""

    def unit(kind: type, *arguments: Any, key: str) -> Any:
        convolution = kind(*arguments, bias=False, indice_key=key)
        return spconv.SparseSequential(convolution, nn.BatchNorm1d(arguments[1], eps=1e-3), nn.ReLU())

    layers = [unit(spconv.SubMConv3d, channels, 16, 3, key="subm1") for channels in (4, 16)]
    for stage, (before, width, padding) in enumerate([(16, 32, 1), (32, 64, 1), (64, 64, (0, 1, 1))], 2):
        layers.append(unit(spconv.SparseConv3d, before, width, 3, 2, padding, key=f"spconv{stage}"))
        layers += [unit(spconv.SubMConv3d, width, width, 3, key=f"subm{stage}") for _ in range(2)]
    return spconv.SparseSequential(*layers, unit(spconv.SparseConv3d, 64, 128, (3, 1, 1), (2, 1, 1), key="down"))


def _unit(before: int, after: int, kernel: int = 3, stride: int = 1, relu: bool = True) -> nn.Module:
    layers = [nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after)]
    return nn.Sequential(*layers, *[nn.ReLU(inplace=True)] * relu)


class _Block(nn.Module):
    def __init__(self, before: int, after: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(_unit(before, after, stride=stride), _unit(after, after, relu=False))
        self.skip = nn.Sequential(nn.MaxPool2d(2), _unit(before, after, 1, relu=False)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu_()


class _Tree(nn.Module):
    """Two blocks, and a root that merges their results with `extra` channels from earlier on."""

    def __init__(self, before: int, after: int, stride: int = 1, extra: int = 0) -> None:
        super().__init__()
        self.first, self.second = _Block(before, after, stride), _Block(after, after)
        self.root = _unit(2 * after + extra, after, 1)

    def forward(self, x: Tensor, *earlier: Tensor) -> Tensor:
        x = self.first(x)
        merged: Tensor = self.root(torch.cat([self.second(x), x, *earlier], 1))
        return merged


class _Stage(nn.Module):
    """Halves the size. Its last root also sees the stage's input."""

    def __init__(self, before: int, after: int, deep: bool) -> None:
        super().__init__()
        self.first = _Tree(before, after, 2) if deep else None
        self.last = _Tree(after, after, 1, before + after) if deep else _Tree(before, after, 2, before)

    def forward(self, x: Tensor) -> Any:
        pooled = nn.functional.max_pool2d(x, 2)
        if self.first is None:
            return self.last(x, pooled)
        x = self.first(x)
        return self.last(x, pooled, x)


class _Deformable(nn.Module):
    def __init__(self, ops: ModuleType, before: int, after: int) -> None:
        super().__init__()
        self.predict = nn.Conv2d(before, 27, 3, padding=1)
        self.convolve, self.norm = ops.DeformConv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)

    def forward(self, x: Tensor) -> Any:
        first, second, logits = self.predict(x).chunk(3, 1)
        return self.norm(self.convolve(x, torch.cat([first, second], 1), logits.sigmoid())).relu_()


class _Merge(nn.Module):
    """Brings a coarse map up to a finer one, and adds them."""

    def __init__(self, ops: ModuleType, before: int, after: int, factor: int = 2) -> None:
        super().__init__()
        self.project, self.node = _Deformable(ops, before, after), _Deformable(ops, after, after)
        self.up = nn.ConvTranspose2d(after, after, 2 * factor, factor, factor // 2, groups=after, bias=False)
        ramp = 1 - (torch.arange(2 * factor) - (factor - 0.5)).abs() / factor
        self.up.weight.data[:] = ramp[:, None] * ramp

    def forward(self, coarse: Tensor, fine: Tensor) -> Any:
        return self.node(self.up(self.project(coarse)) + fine)


class CenterNet(nn.Module):
    """CenterNet on DLA-34: 16 modulated deformable layers and 8 depthwise transposed ones. `ops` is torchvision's."""

    def __init__(self, ops: ModuleType) -> None:
        super().__init__()
        self.stem = nn.Sequential(_unit(3, 16, 7), _unit(16, 16), _unit(16, 32, stride=2), _Tree(32, 64, 2))
        self.stages = nn.ModuleList([_Stage(64, 128, True), _Stage(128, 256, True), _Stage(256, 512, False)])
        self.rounds = nn.ModuleList(
            nn.ModuleList(_Merge(ops, 2 * width, width) for _ in range(count))
            for count, width in enumerate((256, 128, 64), 1)
        )
        self.final = nn.ModuleList([_Merge(ops, 128, 64), _Merge(ops, 256, 64, 4)])
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Conv2d(64, 256, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(256, outputs, 1))
            for outputs in (80, 2, 2)
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        maps, ends = [self.stem(image)], []
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        merges: Any
        for merges in self.rounds:
            for level, merge in enumerate(merges, len(maps) - len(merges)):
                maps[level] = merge(maps[level], maps[level - 1])
            ends.append(maps[-1])
        x = ends.pop()
        for merge in self.final:
            x = merge(ends.pop(), x)
        return [head(x) for head in self.heads]


def calibrated(network: Any, *inputs: Any) -> Any:
    """In eval mode, with the statistics of one pass, so that activations and offsets have a trained model's size."""
    for module in network.modules():
        if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
            module.momentum = 1.0
    with torch.no_grad():
        network.train()(*inputs)
    return network.eval()
