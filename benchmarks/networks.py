"""Well-known networks, with random weights. Each takes the library whose layers it is built from."""

import math
from collections.abc import Callable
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


class Second(nn.Module):
    """SECOND for KITTI's three classes, from points [n, 4] to at most 50 boxes [k, 7], scores [k] and labels [k].

    The sizes and thresholds are those of mmdetection3d's configuration. `spconv` must have its `utils` imported, and
    `nms` is called as `oddconv.torch.boxes.nms` is. `extent` is the range in metres: three minima, then three maxima.
    """

    ANCHORS = ((-0.6, 0.8, 0.6, 1.73), (-0.6, 1.76, 0.6, 1.73), (-1.78, 3.9, 1.6, 1.56))  # bottom, dx, dy, dz
    THRESHOLD = 0.1
    anchors: Tensor

    def __init__(
        self,
        spconv: ModuleType,
        nms: Callable[[Tensor, Tensor, float], Tensor],
        extent: tuple[float, ...] = (0, -40, -3, 70.4, 40, 1),
    ) -> None:
        super().__init__()
        self.sparse_tensor = spconv.SparseConvTensor
        self.nms = nms
        self.to_voxels = spconv.utils.PointToVoxel([0.05, 0.05, 0.1], list(extent), 4, 40_000, 5)
        depth, height, width = self.to_voxels.grid_size
        self.grid = [depth + 1, height, width]
        self.encoder = voxel_backbone(spconv)
        self.fine = nn.Sequential(_unit(256, 128), *[_unit(128, 128) for _ in range(5)])
        self.coarse = nn.Sequential(_unit(128, 256, stride=2), *[_unit(256, 256) for _ in range(5)])
        self.from_fine = _unit(128, 256, 1)
        self.from_coarse = nn.Sequential(nn.ConvTranspose2d(256, 256, 2, 2, bias=False), nn.BatchNorm2d(256), nn.ReLU())
        self.classify = nn.Conv2d(512, 6 * 3, 1)
        self.regress = nn.Conv2d(512, 6 * 7, 1)
        self.direct = nn.Conv2d(512, 6 * 2, 1)
        nn.init.normal_(self.regress.weight, std=0.001)

        rows = torch.linspace(extent[1], extent[4], height // 8)
        columns = torch.linspace(extent[0], extent[3], width // 8)
        centres = torch.cartesian_prod(rows, columns).flip(1)
        shapes = torch.tensor([(*anchor, heading) for anchor in self.ANCHORS for heading in (0, math.pi / 2)])
        self.register_buffer("anchors", torch.cat([centres.repeat_interleave(6, 0), shapes.repeat(len(centres), 1)], 1))

    def features(self, points: Tensor) -> Tensor:
        """The map that the heads read, [1, 512, H, W]."""
        voxels, cells, counts = self.to_voxels(points)
        x = self.sparse_tensor(voxels.sum(1) / counts[:, None], nn.functional.pad(cells, (1, 0)), self.grid, 1)
        fine = self.fine(self.encoder(x).dense().flatten(1, 2))
        return torch.cat([self.from_fine(fine), self.from_coarse(self.coarse(fine))], 1)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.features(points)
        logits, deltas, directions = (
            head(x).permute(0, 2, 3, 1).reshape(len(self.anchors), -1)
            for head in (self.classify, self.regress, self.direct)
        )
        best = logits.amax(1).topk(100).indices
        boxes = _decoded(self.anchors[best], deltas[best], directions[best].argmax(1))
        scores = logits[best].sigmoid()

        kept = []
        for label, score in enumerate(scores.unbind(1)):
            rows = (score > self.THRESHOLD).nonzero()[:, 0]
            rows = rows[self.nms(boxes[rows][:, [0, 1, 3, 4, 6]], score[rows], 0.01)]
            kept.append(3 * rows + label)
        places = torch.cat(kept)
        places = places[scores.flatten()[places].argsort(descending=True)[:50]]
        return boxes[places // 3], scores.flatten()[places], places % 3

    @torch.no_grad()
    def calibrate(self, points: Tensor) -> "Second":
        """Like `calibrated`, and with biases at which 180 of this scan's scores pass the threshold."""
        logits = self.classify(calibrated(self, points).features(points))[0].flatten(1)
        lowest = logits.topk(11).values[:, -2:].mean(1)
        self.classify.bias += torch.tensor(self.THRESHOLD).logit() - lowest  # type: ignore[operator]
        return self


def _decoded(anchors: Tensor, deltas: Tensor, half_turns: Tensor) -> Tensor:
    """SECOND's boxes (x, y, bottom, dx, dy, dz, heading), from anchors of that form and the regression on them."""
    sizes = anchors[:, 3:6] * deltas[:, 3:6].exp()
    centres = anchors[:, :2] + deltas[:, :2] * anchors[:, 3:5].norm(dim=1, keepdim=True)
    bottom = anchors[:, 2] + anchors[:, 5] * (deltas[:, 2] + 0.5) - sizes[:, 2] / 2
    heading = anchors[:, 6] + deltas[:, 6]
    heading = heading + math.pi * (half_turns - (heading / math.pi + 0.25).floor())
    return torch.cat([centres, bottom[:, None], sizes, heading[:, None]], 1)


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
