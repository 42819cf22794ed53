"""MinkUNet-34 twice, as its users would write it for MinkowskiEngine and for spconv."""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

STEM = 32
WIDTHS = (32, 64, 128, 256, 256, 128, 96, 96)
BLOCKS = (2, 3, 4, 6, 2, 2, 2, 2)
SKIPS = (128, 64, 32, STEM)
CLASSES = 20


class WithMinkowski(nn.Module):
    def __init__(self, ME: ModuleType) -> None:
        super().__init__()
        block = importlib.import_module(f"{ME.__name__}.modules.resnet_block").BasicBlock

        def unit(kind: type, before: int, after: int, kernel: int, stride: int = 1, relu: bool = True) -> nn.Module:
            layers = kind(before, after, kernel, stride, dimension=3), ME.MinkowskiBatchNorm(after)
            return nn.Sequential(*layers, *[ME.MinkowskiReLU(inplace=True)] * relu)

        def stage(before: int, after: int, count: int) -> nn.Module:
            shortcut = None if before == after else unit(ME.MinkowskiConvolution, before, after, 1, relu=False)
            first = block(before, after, downsample=shortcut, dimension=3)
            return nn.Sequential(first, *(block(after, after, dimension=3) for _ in range(count - 1)))

        self.tensor, self.cat, self.stem = ME.SparseTensor, ME.cat, unit(ME.MinkowskiConvolution, 3, STEM, 5)
        self.steps, self.stages = nn.ModuleList(), nn.ModuleList()
        for level, (before, after, count) in enumerate(zip((STEM, *WIDTHS), WIDTHS, BLOCKS, strict=False)):
            if level < 4:
                self.steps.append(unit(ME.MinkowskiConvolution, before, before, 2, 2))
            else:
                self.steps.append(unit(ME.MinkowskiConvolutionTranspose, before, after, 2, 2))
            self.stages.append(stage(before if level < 4 else after + SKIPS[level - 4], after, count))
        self.final = ME.MinkowskiConvolution(WIDTHS[-1], CLASSES, 1, dimension=3)

    def forward(self, features: Tensor, coordinates: Tensor) -> Any:
        x, skips = self.stem(self.tensor(features, coordinates)), []
        for level, (step, stage) in enumerate(zip(self.steps, self.stages, strict=True)):
            if level < 4:
                skips.append(x)
            x = stage(step(x) if level < 4 else self.cat(step(x), skips.pop()))
        return self.final(x).F


class WithSpconv(nn.Module):
    def __init__(self, spconv: ModuleType) -> None:
        super().__init__()

        def unit(convolution: Any, relu: bool = True) -> Any:
            return spconv.SparseSequential(
                convolution, nn.BatchNorm1d(convolution.out_channels), *[nn.ReLU(True)] * relu
            )

        def same(before: int, after: int, kernel: int = 3, relu: bool = True) -> Any:
            return unit(spconv.SubMConv3d(before, after, kernel, bias=False), relu)

        class Block(spconv.SparseModule):
            def __init__(self, before: int, after: int) -> None:
                super().__init__()
                self.body = spconv.SparseSequential(same(before, after), same(after, after, relu=False))
                self.shortcut = nn.Identity() if before == after else same(before, after, 1, relu=False)

            def forward(self, x: Any) -> Any:
                return x.replace_feature(self.body(x).features.add_(self.shortcut(x).features).relu_())

        def stage(before: int, after: int, count: int) -> Any:
            return spconv.SparseSequential(Block(before, after), *(Block(after, after) for _ in range(count - 1)))

        self.tensor, self.stem = spconv.SparseConvTensor, same(3, STEM, 5)
        self.steps, self.stages = nn.ModuleList(), nn.ModuleList()
        for level, (before, after, count) in enumerate(zip((STEM, *WIDTHS), WIDTHS, BLOCKS, strict=False)):
            if level < 4:
                self.steps.append(unit(spconv.SparseConv3d(before, before, 2, 2, bias=False, indice_key=level)))
            else:
                self.steps.append(unit(spconv.SparseInverseConv3d(before, after, 2, indice_key=7 - level, bias=False)))
            self.stages.append(stage(before if level < 4 else after + SKIPS[level - 4], after, count))
        self.final = spconv.SubMConv3d(WIDTHS[-1], CLASSES, 1, bias=False)

    def forward(self, features: Tensor, indices: Tensor, grid: list[int]) -> Any:
        x, skips = self.stem(self.tensor(features, indices, grid, 1)), []
        for level, (step, stage) in enumerate(zip(self.steps, self.stages, strict=True)):
            if level < 4:
                skips.append(x.features)
            x = step(x)
            x = stage(x if level < 4 else x.replace_feature(torch.cat([x.features, skips.pop()], 1)))
        return self.final(x).features

    def adopt(self, other: WithMinkowski) -> "WithSpconv":
        """The other's weights. Its taps are in this one's order, if its coordinates have their axes reversed."""
        for mine, theirs in zip(self.state_dict().values(), other.state_dict().values(), strict=True):
            mine.copy_((theirs.permute(2, 0, 1) if theirs.dim() == 3 else theirs).reshape(mine.shape))
        return self
