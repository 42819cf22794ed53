"""Smart-Tree, a sparse U-Net of 8 to 64 channels, for the pretrained checkpoint of uc-vision/smart-tree."""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_WIDEST = 64
_HEADS = ("radius_head", "direction_head", "class_head")


def read_tensors(path: Path) -> dict[str, Tensor]:
    return {key: torch.from_numpy(array) for key, array in np.load(path).items()}


def _normed(convolution: Any) -> list[nn.Module]:
    return [convolution, nn.BatchNorm1d(convolution.out_channels, eps=1e-4), nn.ReLU()]


def _submanifold(spconv: ModuleType, before: int, after: int, kernel: int = 3) -> Any:
    """A level's layers share a key, so that every library builds each rulebook once."""
    return spconv.SubMConv3d(before, after, kernel, bias=False, indice_key=f"level{after}" if kernel > 1 else None)


class _Stack(nn.Module):
    def __init__(self, spconv: ModuleType, *layers: nn.Module) -> None:
        super().__init__()
        self.sequence = spconv.SparseSequential(*layers)

    def forward(self, x: Any) -> Any:
        return self.sequence(x)


class _Residual(_Stack):
    def __init__(self, spconv: ModuleType, before: int, after: int) -> None:
        first = _normed(_submanifold(spconv, before, after))
        second = _normed(_submanifold(spconv, after, after))
        super().__init__(spconv, *first, *second[:2])
        self.identity = spconv.SparseSequential(*[_submanifold(spconv, before, after, 1)] * (before != after))

    def forward(self, x: Any) -> Any:
        y = self.sequence(x)
        return y.replace_feature((y.features + self.identity(x).features).relu())


class _Level(nn.Module):
    def __init__(self, spconv: ModuleType, width: int) -> None:
        super().__init__()
        self.Head = _Residual(spconv, width, width)
        self.U = _Level(spconv, 2 * width) if width < _WIDEST else None
        if self.U is not None:
            key = f"down{width}"
            down = spconv.SparseConv3d(width, 2 * width, 3, 2, 1, bias=False, indice_key=key)
            self.Encode = _Stack(spconv, *_normed(down))
            self.Decode = _Stack(spconv, *_normed(spconv.SparseInverseConv3d(2 * width, width, 3, key, bias=False)))
            self.Tail = _Residual(spconv, 2 * width, width)

    def forward(self, x: Any) -> Any:
        x = self.Head(x)
        if self.U is None:
            return x
        coarser = self.Decode(self.U(self.Encode(x)))
        return self.Tail(x.replace_feature(torch.cat([x.features, coarser.features], 1)))


class SmartTree(nn.Module):
    """Features [n, 3] and indices [n, 4] to each site's radius, direction and class scores."""

    def __init__(self, spconv: ModuleType, state: Mapping[str, Tensor], grid: list[int]) -> None:
        super().__init__()

        def stored(name: str) -> Any:
            outputs, kernel, *_, inputs = state[f"{name}.weight"].shape
            return _submanifold(spconv, inputs, outputs, kernel)

        self.sparse_tensor = spconv.SparseConvTensor
        self.grid = grid
        self.input_conv = _Stack(spconv, *_normed(stored("input_conv.sequence.0")))
        self.UNet = _Level(spconv, 8)
        for head in _HEADS:
            first, second, last = (stored(f"{head}.sequence.{index}") for index in (0, 3, 6))
            self.add_module(head, _Stack(spconv, *_normed(first), *_normed(second), last))
        self.load_state_dict(state)

    def forward(self, features: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.UNet(self.input_conv(self.sparse_tensor(features, indices, self.grid, 1)))
        radius, direction, classes = (self.get_submodule(head)(x).features for head in _HEADS)
        return radius, nn.functional.normalize(direction), classes
