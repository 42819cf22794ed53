"""Sparse convolution, through the interface that we share with spconv."""

import copy
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import oddconv.torch.sparse
from benchmarks.networks import calibrated, voxel_backbone
from benchmarks.tables import OURS, Table
from benchmarks.timing import Call, check, race
from benchmarks.workloads import SPARSE_CHANNELS, Voxels

Libraries = dict[str, ModuleType]


def libraries(**peers: str) -> Libraries:
    found: Libraries = {OURS: oddconv.torch.sparse}
    for name, module in peers.items():
        try:
            found[name.replace("_", "-")] = importlib.import_module(module)
        except ImportError:
            print(f"{module} is not installed, so its column is missing", file=sys.stderr)
    return found


def _check(calls: dict[str, Call], tolerance: float) -> None:
    """spconv's CPU kernels are right on one thread only, and its strided layers give rows in any order."""

    def in_order(x: Any) -> list[Tensor]:
        order = (x.indices.double() @ (4096.0 ** torch.arange(3, -1, -1.0).double()).to(x.indices.device)).argsort()
        return [x.features[order], x.indices[order]]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        ours, *others = (in_order(call()) for call in calls.values())
    finally:
        torch.set_num_threads(threads)
    for theirs in others:
        check(ours[1], theirs[1], 0)
        check(ours[0], theirs[0], tolerance)


def layer(found: Libraries, voxels: Voxels, features: Tensor, cached: bool, tolerance: float = 1e-4) -> dict[str, Call]:
    channels, indices = features.shape[1], voxels.indices.to(features.device)
    state, batch = found[OURS].SubMConv3d(channels, channels, 3, bias=False).state_dict(), int(indices[-1, 0]) + 1

    def contender(spconv: ModuleType) -> Call:
        convolution = spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key="sites")
        convolution.load_state_dict(state)
        convolution.to(features).eval().requires_grad_(False)

        def build() -> Any:
            return convolution(spconv.SparseConvTensor(features, indices, voxels.grid, batch))

        x = build().replace_feature(features)
        return (lambda: convolution(x)) if cached else build

    calls = {name: contender(spconv) for name, spconv in found.items()}
    _check(calls, tolerance)
    return calls


def network(
    found: Libraries, voxels: Voxels, like: Tensor, tolerance: float = 1e-4
) -> tuple[dict[str, Call], Callable[[str], Call]]:
    """Each library's inference, and a way to make its training step. Every pass has other sites than the last."""
    torch.manual_seed(0)
    features, batch = torch.randn(len(voxels.indices), 4).to(like.device), int(voxels.indices[:, 0].max()) + 1
    scans = [voxels.shifted(steps).to(like.device) for steps in range(8)]
    example = found[OURS].SparseConvTensor(features, scans[0], voxels.grid, batch)
    state = calibrated(voxel_backbone(found[OURS]).to(like.device), example).state_dict()

    def passes(name: str) -> tuple[Any, Call]:
        spconv, turns = found[name], itertools.cycle(scans)
        model = voxel_backbone(spconv).to(like.device)
        model.load_state_dict(copy.deepcopy(state))
        return model, lambda: model(spconv.SparseConvTensor(features.to(like.dtype), next(turns), voxels.grid, batch))

    def inference(name: str) -> Call:
        model, forward = passes(name)
        model.eval().to(like.dtype)
        return torch.no_grad()(forward)

    def training(name: str) -> Call:
        model, forward = passes(name)

        def step() -> None:
            model.zero_grad()
            with torch.autocast(like.device.type, like.dtype, enabled=like.dtype != torch.float32):
                out = forward().features
            out.backward(torch.ones_like(out))

        return step

    calls = {name: inference(name) for name in found}
    _check(calls, tolerance)
    return calls, training


def run(street: Voxels, rooms: list[Voxels]) -> Iterator[Table]:
    found, others = libraries(spconv="spconv.pytorch"), [street.shuffled(), *rooms]
    built, reused = Table("Sparse layer, rulebook built", 6), Table("Sparse layer, rulebook cached")
    varied = Table("Sparse layer, rulebook built, other scans")
    for channels in SPARSE_CHANNELS:
        for table, voxels in [(built, street), (reused, street), *((varied, voxels) for voxels in others)]:
            calls = layer(found, voxels, torch.randn(len(voxels.indices), channels), table is reused)
            table.add(f"{voxels.name}, {len(voxels.indices):,} voxels, {channels} channels", race(calls))
    yield from (built, reused, varied)

    inference = Table("Sparse network, inference", 5.5)
    training = Table("Sparse network, training step", 3.5, ceiling=True)
    varied = Table("Sparse network, inference, other scans")
    for voxels in (street, *others):
        calls, step = network(found, voxels, torch.empty(0))
        (inference if voxels is street else varied).add(voxels.name, race(calls))
        if voxels is street:
            training.add(voxels.name, race({OURS: step(OURS), "our inference": calls[OURS]}))
    yield from (inference, varied, training)
