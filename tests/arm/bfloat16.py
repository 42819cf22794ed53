"""The tile product on bfloat16, as a kernel of its own. The layers take that dtype only from PyTorch."""

from typing import NamedTuple

import numpy as np

from oddconv.dispatch.options import team
from oddconv.kernels import disk
from oddconv.kernels.cpu.compiler import tasks
from oddconv.kernels.cpu.compiler.native import Floats, Int64s
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.simd.tile import Panels, for_factors, multiply, tiled


class Job(NamedTuple):
    a_rows: Int64s
    b: Floats
    c_rows: Int64s
    rows: int
    depth: int


def task(v, job, index):
    multiply(v, job.a_rows, 1, Panels(job.b, v.width, 0, 1), job.depth, job.c_rows, job.rows, 0, True)


def _paired(matrix):
    """Each two neighbours in a row as bfloat16, in the place of one float32."""
    return np.ascontiguousarray(matrix.view(np.uint32) >> 16, np.uint16).view(np.float32)


def _addresses(matrix):
    return matrix.ctypes.data + np.arange(len(matrix)) * matrix.strides[0]


def product(a, b):
    """a @ b for a `b` of one panel, and the machine code that computed it."""
    rows, depth = a.shape
    v = for_factors(tiled(host(), "bfloat16", b.shape[1]), "bfloat16", depth)
    assert v.paired
    left = _paired(np.pad(a, ((0, v.rows), (0, 0))))
    out = np.zeros((len(left), v.width), np.float32)
    job = Job(_addresses(left), _paired(b.T.copy()).T.copy(), _addresses(out), rows, depth // 2)
    plan = Plan()
    plan.launch(task, v, job, tasks=1, work=1)
    Executor(plan)(team(1))
    return out[:rows], disk.read(tasks.source(tasks.Entry(task, v, Job, None, ())).symbol())


def count_bfdot(code):
    """The words of an object file that encode BFDOT on four lanes, by a vector or by one lane of it."""
    words = np.frombuffer(code, "<u4", len(code) // 4)
    return int(((words & 0xFFE0FC00 == 0x6E40FC00) | (words & 0xFFC0F400 == 0x4F40F000)).sum())
