"""The GPU rows. Layers are timed with CUDA events, and networks by the wall clock."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from benchmarks import attention, deformable, minkowski, sparse, transposed
from benchmarks.tables import OURS, Table
from benchmarks.timing import Call, check, race, wall_clock
from benchmarks.workloads import (
    DEFORMABLE,
    OTHER_DEFORMABLE,
    SPARSE_CHANNELS,
    TRANSPOSED,
    Deformable,
    Transposed,
    Voxels,
)
from oddconv.dispatch.options import requesting
from oddconv.io import simulate_scan
from oddconv.torch import points

# For each dtype, how far two right answers may differ. The peers sum some gradients in half precision.
_TOLERANCES = {torch.float16: 5e-2, torch.bfloat16: 1e-1, torch.float32: 5e-3}


def _events(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _until_done(call: Call) -> float:
    torch.cuda.synchronize()
    return wall_clock(lambda: (call(), torch.cuda.synchronize()))


def _peak_bytes(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _table(title: str, dtype: torch.dtype, target: float, ceiling: bool = False) -> Table:
    """The targets are for float16."""
    aim = target if dtype == torch.float16 or ceiling else None
    return Table(f"{title}, {str(dtype).removeprefix('torch.')}", aim, ceiling)


class Row(NamedTuple):
    """One race, in a form that can be sent to another process."""

    table: Table
    label: str
    contenders: Callable[[], dict[str, Call]]  # checks that they agree
    clock: Callable[[Call], float] = _events
    weighs_memory: bool = False

    def __str__(self) -> str:
        return f"{self.table.title}, {self.label}"


def warm(row: Row) -> None:
    torch.set_num_threads(1)
    for call in row.contenders().values():
        call()
    torch.cuda.empty_cache()


def measure(row: Row) -> tuple[dict[str, float], float | None]:
    """Each contender's time, and our peak memory over torchvision's. A GPU has no spinning workers to wait for."""
    calls = row.contenders()
    times = race(calls, row.clock, turn=0.03, pause=0)
    return times, _peak_bytes(calls[OURS]) / _peak_bytes(calls["torchvision"]) if row.weighs_memory else None


def _deform_calls(shape: Deformable, dtype: torch.dtype, make: Callable[..., dict[str, Call]]) -> dict[str, Call]:
    tensors = [x.to("cuda", dtype) for x in shape.tensors(8)]
    if make is deformable.against_dense:
        return make(shape, tensors)
    calls = make(shape, tensors, _TOLERANCES[dtype])
    try:
        from deformops.integrations.torchvision import deform_conv2d

        pair = {OURS: deformable.FUNCTIONS[OURS], "deformops": deform_conv2d}
        calls["deformops"] = make(shape, tensors, _TOLERANCES[dtype], pair)["deformops"]
    except Exception as error:  # it is optional, and we already agree with torchvision
        print(f"deformops cannot run {shape}: {type(error).__name__}: {error}", file=sys.stderr)
    return calls


def deform() -> Iterator[Row]:
    for dtype in _TOLERANCES:
        races = [(_table("Deformable forward, channels-last", dtype, 3, True), DEFORMABLE, deformable.against_dense)]
        if dtype != torch.bfloat16:  # torchvision has no kernel for it
            races += [
                (_table("Deformable forward", dtype, 4), DEFORMABLE, deformable.calls),
                (_table("Deformable forward, other shapes", dtype, 1), OTHER_DEFORMABLE, deformable.calls),
                (_table("Deformable forward and backward", dtype, 3), DEFORMABLE, deformable.training_steps),
            ]
        for table, shapes, make in races:
            for shape in shapes:
                contenders = partial(_deform_calls, shape, dtype, make)
                yield Row(table, str(shape), contenders, weighs_memory=make is deformable.training_steps)


def _sparse_libraries(dtype: torch.dtype) -> sparse.Libraries:
    if dtype == torch.bfloat16:
        return sparse.libraries()
    found = sparse.libraries(spconv="spconv.pytorch", spconv_triton="spconv_triton.pytorch")
    if "spconv" in found and found["spconv"].ops.CPU_ONLY_BUILD:
        del found["spconv"]
    return found


def _layer_calls(street: Voxels, channels: int, dtype: torch.dtype) -> dict[str, Call]:
    features = torch.randn(len(street.indices), channels, device="cuda", dtype=dtype)
    return sparse.layer(_sparse_libraries(dtype), street, features, True, _TOLERANCES[dtype])


def _network_calls(scans: Voxels, dtype: torch.dtype, training: bool) -> dict[str, Call]:
    like = torch.empty(0, device="cuda", dtype=dtype)
    calls, step, _ = sparse.network(_sparse_libraries(dtype), scans, like, _TOLERANCES[dtype])
    return {name: step(name) for name in calls} if training else calls


def sparse_layers(street: Voxels) -> Iterator[Row]:
    scans = street.batched(4)
    for dtype in _TOLERANCES:
        table = _table("Sparse layer, rulebook cached", dtype, 1)
        for channels in SPARSE_CHANNELS:
            yield Row(table, f"{street.name}, {channels} channels", partial(_layer_calls, street, channels, dtype))
        for title, training in (("Sparse network, inference", False), ("Sparse network, training step", True)):
            yield Row(
                _table(title, dtype, 1.3), scans.name, partial(_network_calls, scans, dtype, training), _until_done
            )


def _engines() -> sparse.Libraries:
    return {name: ME for name, ME in minkowski.engines().items() if name == OURS or ME.is_cuda_available()}


def _unet_calls(room: Voxels, training: bool) -> dict[str, Call]:
    return minkowski.networks(_engines(), room, "cuda", _TOLERANCES[torch.float32])[training]


def _channelwise_calls(channels: int, side: int, training: bool) -> dict[str, Call]:
    return minkowski.channelwise(_engines(), channels, side, "cuda", _TOLERANCES[torch.float32])[training]


def gridless(room: Voxels) -> Iterator[Row]:
    """In float32, since MinkowskiEngine has no half types."""
    table = Table(
        "MinkUNet-34, beside our spconv layers, float32", 1.1, ceiling=True, reported_only=("MinkowskiEngine",)
    )
    for title, training in (("inference", False), ("training step", True)):
        yield Row(table, f"{room.name}, {title}", partial(_unet_calls, room, training), _until_done)
    for title, training in (("Channelwise 7x7, forward", False), ("Channelwise 7x7, forward and backward", True)):
        table = Table(f"{title}, float32")
        for channels, side in minkowski.STAGES:
            label = f"{channels} channels at {side}x{side}"
            yield Row(table, label, partial(_channelwise_calls, channels, side, training))


def attend() -> Iterator[Row]:
    for title, backward in (("Attention, forward", False), ("Attention, forward and backward", True)):
        table = Table(f"{title}, float32")
        for label, encoder in (("encoder", True), ("decoder", False)):
            yield Row(table, label, partial(attention.contenders, encoder, backward, "cuda"))


def _upsample_calls(shape: Transposed, dtype: torch.dtype, order: str, backward: bool) -> dict[str, Call]:
    tensors = [x.to("cuda", dtype) for x in shape.tensors(16)]
    return transposed.in_pytorch(shape, tensors, order, backward, _TOLERANCES[dtype])


def upsample() -> Iterator[Row]:
    for dtype in _TOLERANCES:
        for title, backward in (("Transposed forward", False), ("Transposed forward and backward", True)):
            table = _table(title, dtype, 2)
            for shape in TRANSPOSED:
                for order in transposed.ORDERS:
                    yield Row(table, f"{shape}, {order}", partial(_upsample_calls, shape, dtype, order, backward))


def _point_calls(name: str) -> dict[str, Call]:
    """PV-RCNN's sizes, on two simulated scans."""
    cloud = torch.from_numpy(simulate_scan().points[:, :3]).float()
    cloud = cloud[torch.randperm(len(cloud), generator=torch.Generator().manual_seed(0))[: 2 * 16384]].cuda()
    counts = torch.full((2,), 16384, device="cuda")
    queries = cloud[points.farthest(cloud, 2048, counts=counts)]
    samples = {"counts": counts, "query_counts": counts // 8}
    balls = points.within(cloud, queries, 0.8, 32, **samples)
    features = torch.randn(len(cloud), 64, device="cuda", requires_grad=True)
    grad = torch.randn(*balls.shape, 64, device="cuda")
    call = {
        "farthest": lambda: points.farthest(cloud, 2048, counts=counts),
        "nearest": lambda: points.nearest(cloud, queries, 16, **samples),
        "within": lambda: points.within(cloud, queries, 0.8, 32, **samples),
        "gather": lambda: points.gather(features.detach(), balls),
        "gather_grad": lambda: torch.autograd.grad(points.gather(features, balls), features, grad),
    }[name]

    def plain() -> object:
        with requesting(f"points_{name}", "torch"):
            return call()

    check(call(), plain(), 1e-5 if name == "gather_grad" else 0)
    return {OURS: call, "our fallback": plain}


def point_operators() -> Iterator[Row]:
    table = Table("Point operators, 2 x 16,384 points and 2 x 2,048 picks, float32")
    for name in ("farthest", "nearest", "within", "gather", "gather_grad"):
        yield Row(table, name, partial(_point_calls, name))
