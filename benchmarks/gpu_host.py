"""What the GPU path asks of the host and the device, counted with no GPU: on CPU tensors, with no kernel run."""

import importlib.util
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import oddconv.torch
from benchmarks import deformable
from benchmarks.networks import voxel_backbone
from benchmarks.tables import OURS, Facts
from benchmarks.timing import Call, race
from benchmarks.workloads import Deformable, Transposed, Voxels
from oddconv.dispatch import registry
from oddconv.kernels.gpu import device
from oddconv.kernels.gpu.checking import variants
from oddconv.torch import sparse
from oddconv.torch.engine import bridge, private

_KINDS = {"empty": "allocations", "sort": "sorts", "unique": "sorts", "copy": "copies", "clone": "copies"}
_COLUMNS = ["launches", "bound by Triton", "allocations", "copies", "sorts", "other ops"]


class _Counting(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view:
            self._counts[next((kind for word, kind in _KINDS.items() if word in op.name()), "other ops")] += 1
        return op(*args, **kwargs or {})


@contextmanager
def _stubbed(counts: Counter[str]) -> Iterator[None]:
    import triton

    class Compiled:
        def __init__(self, marks: bool) -> None:
            self._marks = marks

        def __getitem__(self, grid: Any) -> Any:
            return self.launch

        def launch(self, *arguments: Any) -> None:
            counts["launches"] += 1
            if self._marks:  # the host reads this total, to learn how many sites there are
                arguments[1].numpy()[-1] = 100

    def bind(function: Any, **arguments: Any) -> Compiled:
        counts["bound by Triton"] += 1
        compiled = Compiled(function.fn.__name__ == "_mark_cells")
        compiled.launch(*(arguments[name] for name in function.arg_names))
        return compiled

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(triton.JITFunction, "run", bind))
        patches.enter_context(mock.patch.object(device, "obstacle", lambda target: None))
        patches.enter_context(mock.patch.object(bridge, "on_host", lambda tensor: False))
        patches.enter_context(mock.patch.object(variants, "is_trusted", lambda name: True))
        patches.callback(registry.forget)
        registry.forget()
        yield


def _workloads(street: Voxels) -> dict[str, Call]:
    """On small operands, since no count depends on their size."""
    shape, indices, network = Deformable(16, 16, 4, 4), street.indices[:100], voxel_backbone(sparse).eval()
    tensors, function, features = shape.tensors(), deformable.FUNCTIONS[OURS], torch.randn(100, 4)
    unit = sparse.SparseSequential(sparse.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU()).eval()
    x, weight = Transposed(16, 4, 2).tensors()
    sites = unit(sparse.SparseConvTensor(features, indices, street.grid, 1))
    return {
        "Deformable forward, NCHW": lambda: deformable.forward(function, shape, tensors),
        "Transposed forward": lambda: oddconv.torch.depthwise_conv_transpose2d(x, weight, stride=2),
        "Sparse layer with batch norm and ReLU, rulebook cached": lambda: unit(sites),
        "Sparse network, inference": lambda: network(sparse.SparseConvTensor(features, indices, street.grid, 1)),
    }


def run(street: Voxels) -> Iterator[Facts]:
    facts, counts = Facts("The GPU path, counted without a GPU", ["A warm call", *_COLUMNS, "host µs"]), Counter[str]()
    if importlib.util.find_spec("triton") is None:
        facts.rows.append(["needs Triton", *[""] * (len(_COLUMNS) + 1)])
    else:
        with _stubbed(counts), torch.no_grad():
            for label, call in _workloads(street).items():
                seconds = race({OURS: call})[OURS]
                counts.clear()
                with mock.patch.object(private, "watched", lambda: False), _Counting(counts):
                    call()
                facts.rows.append([label, *(str(counts[name]) for name in _COLUMNS), f"{seconds * 1e6:,.0f}"])
    yield facts
