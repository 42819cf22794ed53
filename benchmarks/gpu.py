"""The GPU rows. Layers are timed with CUDA events, and networks by the wall clock."""

from collections.abc import Iterator

import torch

from benchmarks import deformable, sparse, transposed
from benchmarks.tables import OURS, Facts, Table
from benchmarks.timing import Call, race, wall_clock
from benchmarks.workloads import DEFORMABLE, OTHER_DEFORMABLE, SPARSE_CHANNELS, TRANSPOSED, Voxels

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


def deform() -> Iterator[Table | Facts]:
    for dtype, tolerance in _TOLERANCES.items():
        forward, both = _table("Deformable forward", dtype, 4), _table("Deformable forward and backward", dtype, 3)
        dense = _table("Deformable forward, channels-last", dtype, 3, ceiling=True)
        others = _table("Deformable forward, other shapes", dtype, 1)
        memory = Facts(f"Peak memory of {both.title.lower()}", ["", "over torchvision's (at most 0.33)"])
        for shape in DEFORMABLE + OTHER_DEFORMABLE:
            tensors = [x.to("cuda", dtype) for x in shape.tensors(8)]
            if shape in DEFORMABLE:
                dense.add(str(shape), race(deformable.against_dense(shape, tensors), _events))
            if dtype == torch.bfloat16:  # torchvision has no kernel for it
                continue
            times = race(deformable.calls(shape, tensors, tolerance), _events)
            (forward if shape in DEFORMABLE else others).add(str(shape), times)
            if shape in DEFORMABLE:
                steps = deformable.training_steps(shape, tensors, tolerance)
                both.add(str(shape), race(steps, _events))
                memory.rows.append([str(shape), f"{_peak_bytes(steps[OURS]) / _peak_bytes(steps['torchvision']):.2f}"])
        yield from (result for result in (forward, others, dense, both, memory) if result.rows)


def sparse_layers(street: Voxels) -> Iterator[Table]:
    peers = sparse.libraries(spconv="spconv.pytorch", spconv_triton="spconv_triton.pytorch")
    if "spconv" in peers and peers["spconv"].ops.CPU_ONLY_BUILD:
        del peers["spconv"]
    for dtype, tolerance in _TOLERANCES.items():
        found = {OURS: peers[OURS]} if dtype == torch.bfloat16 else peers
        table = _table("Sparse layer, rulebook cached", dtype, 1)
        for channels in SPARSE_CHANNELS:
            features = torch.randn(len(street.indices), channels, device="cuda", dtype=dtype)
            calls = sparse.layer(found, street, features, True, tolerance)
            table.add(f"{street.name}, {channels} channels", race(calls, _events))
        yield table
        scans = street.batched(4)
        calls, step = sparse.network(found, scans, torch.empty(0, device="cuda", dtype=dtype), tolerance)
        yield _table("Sparse network, inference", dtype, 1.3).add(scans.name, race(calls, _until_done))
        steps = {name: step(name) for name in found}
        yield _table("Sparse network, training step", dtype, 1.3).add(scans.name, race(steps, _until_done))


def upsample() -> Iterator[Table]:
    for dtype, tolerance in _TOLERANCES.items():
        for title, backward in (("Transposed forward", False), ("Transposed forward and backward", True)):
            table = _table(title, dtype, 2)
            for shape in TRANSPOSED:
                tensors = [x.to("cuda", dtype) for x in shape.tensors(16)]
                for order in transposed.ORDERS:
                    calls = transposed.in_pytorch(shape, tensors, order, backward, tolerance)
                    table.add(f"{shape}, {order}", race(calls, _events))
            yield table
