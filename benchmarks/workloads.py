"""The shapes and data that are timed."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oddconv.io import VoxelSettings, read_cloud, simulate_scan
from oddconv.kernels.cpu.runtime import machine


def target(widest: float, avx2: float) -> float:
    """A target that is lower without AVX-512."""
    return widest if machine.instruction_set() == "AVX-512" else avx2


class Deformable(NamedTuple):
    channels: int
    out_channels: int
    height: int
    width: int
    kernel: int = 3
    stride: int = 1
    groups: int = 1
    offset_groups: int = 1

    @property
    def padding(self) -> int:
        return self.kernel // 2

    @property
    def out_size(self) -> tuple[int, int]:
        return (self.height - 1) // self.stride + 1, (self.width - 1) // self.stride + 1

    @property
    def multiply_adds(self) -> int:
        return self.out_size[0] * self.out_size[1] * self.kernel**2 * self.channels * self.out_channels // self.groups

    def __str__(self) -> str:
        changed = [
            f"{k.replace('_', ' ')} {n}"
            for k, usual in self._field_defaults.items()
            if (n := getattr(self, k)) != usual
        ]
        return ", ".join([f"{self.channels}→{self.out_channels} at {self.height}x{self.width}", *changed])

    def tensors(self, batch: int = 1) -> list[Tensor]:
        """x, offset, weight, bias, mask."""
        torch.manual_seed(0)
        points, depth = self.offset_groups * self.kernel**2, self.channels // self.groups
        return [
            torch.randn(batch, self.channels, self.height, self.width),
            2 * torch.randn(batch, 2 * points, *self.out_size),
            torch.randn(self.out_channels, depth, self.kernel, self.kernel) / (self.kernel * depth**0.5),
            torch.randn(self.out_channels),
            torch.rand(batch, points, *self.out_size),
        ]


DEFORMABLE = [Deformable(c, c, *size) for c, *size in ((64, 128, 128), (128, 100, 152), (256, 50, 76), (512, 19, 19))]
OTHER_DEFORMABLE = [
    Deformable(128, 128, 100, 152, stride=2),
    Deformable(128, 128, 50, 76, offset_groups=4),
    Deformable(128, 128, 50, 76, groups=128),
    Deformable(64, 64, 64, 64, kernel=7),
    Deformable(3, 20, 128, 128),
    Deformable(256, 256, 50, 76, kernel=1),
    Deformable(512, 512, 8, 8),
]


class Transposed(NamedTuple):
    channels: int
    side: int
    stride: int

    def __str__(self) -> str:
        return f"{self.channels} at {self.side}x{self.side}, stride {self.stride}"

    def tensors(self, batch: int = 1) -> list[Tensor]:
        """x, weight."""
        torch.manual_seed(0)
        kernel = 2 * self.stride
        return [torch.randn(batch, self.channels, self.side, self.side), torch.randn(self.channels, 1, kernel, kernel)]

    @property
    def window(self) -> dict[str, int]:
        return {"stride": self.stride, "padding": self.stride // 2}


TRANSPOSED = [Transposed(64, 64, 2), Transposed(256, 32, 2), Transposed(64, 32, 4)]
OTHER_TRANSPOSED = [Transposed(64, 128, 2), Transposed(21, 33, 8), Transposed(3, 128, 2), Transposed(16, 4, 2)]
SPARSE_CHANNELS = (16, 32, 64, 128)
SECOND = VoxelSettings((0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1), features=("x", "y", "z", "1"))
SECOND_GRID = [41, 1600, 1408]


class Voxels(NamedTuple):
    name: str
    indices: Tensor
    grid: list[int]

    def shifted(self, steps: int) -> Tensor:
        """The same scan a few cells along y, which changes every strided rulebook."""
        indices = self.indices.clone()
        indices[:, 2] = (indices[:, 2] + steps) % self.grid[1]
        return indices

    def shuffled(self) -> "Voxels":
        order = torch.randperm(len(self.indices), generator=torch.Generator().manual_seed(0))
        return Voxels(f"{self.name}, shuffled", self.indices[order], self.grid)

    def batched(self, count: int) -> "Voxels":
        parts = [self.shifted(3 * i) + torch.tensor([i, 0, 0, 0], dtype=torch.int32) for i in range(count)]
        return Voxels(f"{count} x {self.name}", torch.cat(parts), self.grid)


def street(scan: Path | None) -> Voxels:
    """SECOND's voxels, in order of first appearance as a voxel generator gives them."""
    _, indices, voxel_of_point = SECOND.apply(simulate_scan().points if scan is None else read_cloud(scan))
    kept = voxel_of_point[voxel_of_point >= 0]
    order = kept[np.sort(np.unique(kept, return_index=True)[1])]
    return Voxels("simulated scan" if scan is None else scan.name, torch.from_numpy(indices[order]).int(), SECOND_GRID)


def room(scan: Path) -> Voxels:
    """An indoor scan in 5 cm voxels."""
    indices = torch.from_numpy(VoxelSettings((0.05,) * 3, features=("1",)).apply(read_cloud(scan)).indices).int()
    return Voxels(scan.name, indices, (indices[:, 1:].amax(0) + 32).tolist())


def simulated_room() -> Voxels:
    """The surfaces of a room and of some boxes in it, in 5 cm voxels, of which a scan would have missed a third."""
    rng, filled = np.random.default_rng(0), np.zeros((1, 56, 150, 170), bool)
    filled[:, 0] = filled[:, :, [0, -1]] = filled[..., [0, -1]] = True
    for (y, x), (height, depth, width) in zip(
        rng.integers(120, size=(10, 2)), rng.integers(8, 30, (10, 3)), strict=True
    ):
        filled[:, :height, y : y + depth, x : x + width] = True
        filled[:, : height - 1, y + 1 : y + depth - 1, x + 1 : x + width - 1] = False
    indices = torch.from_numpy(np.argwhere(filled & (rng.random(filled.shape) < 2 / 3))).int()
    return Voxels("simulated room", indices, (indices[:, 1:].amax(0) + 32).tolist())
