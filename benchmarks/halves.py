"""bfloat16 on a CPU, against our own float32."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import deformable, sparse
from benchmarks.tables import OURS, Table
from benchmarks.timing import check, race
from benchmarks.workloads import DEFORMABLE, Voxels
from oddconv.kernels.cpu.runtime.machine import host

_TOLERANCE = 2e-2


def run(street: Voxels) -> Iterator[Table]:
    title, target = ("with", 1.5) if host().bfloat16_dot else ("without", None)
    table = Table(f"bfloat16, on a processor {title} its dot product", target)
    for shape in DEFORMABLE[2:]:
        narrow = [x.bfloat16() for x in shape.tensors()]
        wide, forward = [x.float() for x in narrow], partial(deformable.forward, deformable.FUNCTIONS[OURS], shape)
        check(forward(narrow), forward(wide), _TOLERANCE)
        table.add(f"Deformable, {shape}", race({OURS: partial(forward, narrow), "float32": partial(forward, wide)}))
    calls = {
        name: sparse.network(sparse.libraries(), street, torch.empty(0, dtype=dtype)).inference[OURS]
        for name, dtype in ((OURS, torch.bfloat16), ("float32", torch.float32))
    }
    check(calls[OURS]().features, calls["float32"]().features, 5 * _TOLERANCE)  # twelve layers, each rounded
    yield table.add("Sparse network, inference", race(calls))
