"""MinkowskiEngine's interface: a whole U-Net, and ConvNeXt-V2's channelwise layer."""

import copy
import itertools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import oddconv.torch.minkowski
import oddconv.torch.sparse
from benchmarks.minkunet import WithMinkowski, WithSpconv
from benchmarks.networks import calibrated
from benchmarks.sparse import Libraries, libraries
from benchmarks.tables import OURS, Table
from benchmarks.timing import Call, check, race
from benchmarks.workloads import Voxels

Passes = tuple[dict[str, Call], dict[str, Call]]  # without gradients, and with them

_ORIGINAL, _SPCONV, _DENSE = "MinkowskiEngine", "our spconv layers", "PyTorch, dense"
STAGES = ((96, 56), (192, 28), (384, 14), (768, 7))  # ConvNeXt-V2 Tiny's channels and sides
_IMAGES, _VISIBLE = 8, 0.4  # a batch, and the share of its 7x7 patches that pre-training leaves unmasked


def _training(model: nn.Module, forward: Call) -> Call:
    def step() -> None:
        model.zero_grad()
        out = forward()
        out.backward(torch.ones_like(out))

    return step


def engines() -> Libraries:
    return libraries(MinkowskiEngine=_ORIGINAL) | {OURS: oddconv.torch.minkowski}


def networks(found: Libraries, voxels: Voxels, device: str = "cpu", tolerance: float = 1e-4) -> Passes:
    """Inference and training steps. Every pass has other sites than the last, and builds all its rulebooks."""
    torch.manual_seed(0)
    features = torch.randn(len(voxels.indices), 3, device=device)
    scans = [voxels.shifted(steps).to(device) for steps in range(8)]
    as_xyz = [scan[:, [0, 3, 2, 1]] for scan in scans]
    ours = calibrated(WithMinkowski(found[OURS]).to(device), features, as_xyz[0])
    models: dict[str, nn.Module] = {name: WithMinkowski(ME) for name, ME in found.items()}
    for model in models.values():
        model.load_state_dict(ours.state_dict())
    models[_SPCONV] = WithSpconv(oddconv.torch.sparse).adopt(ours)

    def forward(name: str, model: nn.Module) -> Call:
        model.to(device)
        turns, rest = (itertools.cycle(scans), [voxels.grid]) if name == _SPCONV else (itertools.cycle(as_xyz), [])
        return lambda: model(features, next(turns), *rest)

    inference = {name: torch.no_grad()(forward(name, model.eval())) for name, model in models.items()}
    first, *others = (call() for call in inference.values())
    for theirs in others:
        check(first, theirs, tolerance)
    learners = {name: WithMinkowski(ME) for name, ME in found.items()} | {_SPCONV: copy.deepcopy(models[_SPCONV])}
    return inference, {name: _training(model, forward(name, model.train())) for name, model in learners.items()}


def channelwise(found: Libraries, channels: int, side: int, device: str = "cpu", tolerance: float = 1e-4) -> Passes:
    """Forward, and with both gradients. The dense layer gets the masked image, whose other outputs would be dropped."""
    torch.manual_seed(0)
    patches = torch.rand(_IMAGES, 7, 7, device=device) < _VISIBLE
    visible = patches.repeat_interleave(side // 7, 1).repeat_interleave(side // 7, 2)
    pixels = torch.randn(_IMAGES, side, side, channels, device=device) * visible[..., None]
    image = pixels.permute(0, 3, 1, 2).requires_grad_()
    dense = nn.Conv2d(channels, channels, 7, padding=3, groups=channels, bias=False, device=device)

    def contender(ME: ModuleType) -> tuple[nn.Module, Call]:
        layer = ME.MinkowskiChannelwiseConvolution(channels, 7, dimension=2).to(device)
        layer.load_state_dict({"kernel": dense.weight.permute(3, 2, 1, 0).reshape(49, channels)})
        rows: Tensor = pixels[visible]
        x: Any = ME.SparseTensor(rows, visible.nonzero().int().contiguous(), requires_grad=True)
        check(layer(x).F, dense(image).permute(0, 2, 3, 1)[visible], tolerance)
        return layer, lambda: layer(x).F

    passes = {name: contender(ME) for name, ME in found.items()} | {_DENSE: (dense, lambda: dense(image))}
    forward = {name: torch.no_grad()(call) for name, (_, call) in passes.items()}
    return forward, {name: _training(layer, call) for name, (layer, call) in passes.items()}


def run(rooms: list[Voxels]) -> Iterator[Table]:
    found = engines()
    beside = Table("MinkUNet-34, beside our spconv layers", 1.1, ceiling=True)
    against = Table("MinkUNet-34, against MinkowskiEngine")
    for voxels in rooms:
        for title, calls in zip(("inference", "training step"), networks(found, voxels), strict=True):
            label, times = f"{voxels.name}, {len(voxels.indices):,} voxels, {title}", race(calls)
            beside.add(label, {name: times[name] for name in (OURS, _SPCONV)})
            against.add(label, {name: times[name] for name in found})
    yield beside
    if _ORIGINAL in found:
        yield against

    tables = Table("Channelwise 7x7, forward"), Table("Channelwise 7x7, forward and backward")
    for channels, side in STAGES:
        for table, calls in zip(tables, channelwise(found, channels, side), strict=True):
            table.add(f"{channels} channels at {side}x{side}", race(calls))
    yield from tables
