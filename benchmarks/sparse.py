"""Sparse convolution, through the interface that we share with spconv."""

import copy
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import oddconv.torch.sparse
from benchmarks import zeros
from benchmarks.networks import calibrated, voxel_backbone
from benchmarks.smart_tree import SmartTree, read_tensors
from benchmarks.tables import OURS, Table
from benchmarks.timing import Call, check, race
from benchmarks.workloads import SPARSE_CHANNELS, Voxels, target

Libraries = dict[str, ModuleType]

_TRAINED = 2 / 3  # the share of zeros after a trained network's ReLU


def libraries(**peers: str) -> Libraries:
    found: Libraries = {OURS: oddconv.torch.sparse}
    for name, module in peers.items():
        try:
            found[name.replace("_", "-")] = importlib.import_module(module)
        except ImportError:
            print(f"{module} is not installed, so its column is missing", file=sys.stderr)
    return found


@contextmanager
def one_thread() -> Iterator[None]:
    """For checks, since spconv's CPU kernels are right on one thread only."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _check(calls: dict[str, Call], tolerance: float) -> None:
    """spconv's strided layers give rows in any order."""

    def in_order(x: Any) -> list[Tensor]:
        order = (x.indices.double() @ (4096.0 ** torch.arange(3, -1, -1.0).double()).to(x.indices.device)).argsort()
        return [x.features[order], x.indices[order]]

    with one_thread():
        ours, *others = (in_order(call()) for call in calls.values())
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


class Network(NamedTuple):
    inference: dict[str, Call]  # by library
    training: Callable[[str], Call]  # makes a library's step
    label: str


def network(
    found: Libraries, voxels: Voxels, like: Tensor, tolerance: float = 1e-4, zero_share: float | None = None
) -> Network:
    """SECOND's backbone with random weights. Every pass has other sites than the last.

    `zero_share` sets the norms so that this share of each ReLU's outputs is zero.
    """
    torch.manual_seed(0)
    features, batch = torch.randn(len(voxels.indices), 4).to(like.device), int(voxels.indices[:, 0].max()) + 1
    scans = [voxels.shifted(steps).to(like.device) for steps in range(8)]
    example = found[OURS].SparseConvTensor(features, scans[0], voxels.grid, batch)
    source = voxel_backbone(found[OURS]).to(like.device)
    source = calibrated(source, example) if zero_share is None else zeros.with_zeros(source, zero_share, example)
    state = source.state_dict()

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
    return Network(calls, training, f"{voxels.name}, {zeros.share_of_work(source, example):.0%} zeros")


def _smart_tree(found: Libraries, folder: Path) -> tuple[str, dict[str, Call]]:
    state = read_tensors(folder / "weights.npz")
    inputs = read_tensors(folder / "inputs.npz")
    example = inputs["features"], inputs["indices"]
    models = {name: SmartTree(spconv, state, inputs["spatial_shape"].tolist()).eval() for name, spconv in found.items()}
    calls: dict[str, Call] = {name: torch.no_grad()(partial(model, *example)) for name, model in models.items()}
    with one_thread():
        for call in calls.values():
            check(calls[OURS](), call())
    share = zeros.share_of_work(models[OURS], *example)
    return f"Smart-Tree, pretrained, {len(example[0]):,} voxels, {share:.0%} zeros", calls


def layers(street: Voxels, rooms: list[Voxels]) -> Iterator[Table]:
    found = libraries(spconv="spconv.pytorch")
    built = Table("Sparse layer, rulebook built", 6)
    reused = Table("Sparse layer, rulebook cached")
    varied = Table("Sparse layer, rulebook built, other scans")
    skipping = Table("Sparse layer, rulebook cached, drawn zeros")
    for channels in SPARSE_CHANNELS:
        for table, voxels in [(built, street), (reused, street), *((varied, x) for x in (street.shuffled(), *rooms))]:
            calls = layer(found, voxels, torch.randn(len(voxels.indices), channels), table is reused)
            table.add(f"{voxels.name}, {len(voxels.indices):,} voxels, {channels} channels, no zeros", race(calls))
        features = torch.randn(len(street.indices), channels) * (torch.rand(len(street.indices), channels) > _TRAINED)
        label = f"{street.name}, {channels} channels, {zeros.share(features):.0%} zeros"
        skipping.add(label, race(layer(found, street, features, cached=True)))
    yield from (built, reused, skipping, varied)


def networks(street: Voxels, rooms: list[Voxels], smart_tree: Path | None) -> Iterator[Table]:
    found = libraries(spconv="spconv.pytorch")
    like = torch.empty(0)
    trained = Table("Sparse network, trained activations", target(7.5, avx2=5.5))
    calls, _, label = network(found, street, like, zero_share=_TRAINED)
    trained.add(f"SECOND's backbone, drawn, {label}", race(calls))
    if smart_tree is not None:
        label, calls = _smart_tree(found, smart_tree)
        trained.add(label, race(calls))
    yield trained

    calls, step, label = network(found, street, like)
    yield Table("Sparse network, random weights", target(6, avx2=4.5)).add(label, race(calls))
    varied = Table("Sparse network, random weights, other scans")
    for voxels in (street.shuffled(), *rooms):
        other = network(found, voxels, like)
        varied.add(other.label, race(other.inference))
    yield varied

    dense = network(found, street, like, zero_share=0)
    yield Table("Sparse network, no zeros").add(dense.label, race(dense.inference))
    times = race({OURS: step(OURS), "our inference with no zeros": dense.inference[OURS]})
    yield Table("Sparse network, training step", 3.5, ceiling=True).add(label, times)
