"""Broadcasting a table of one output to many, for a layer whose residual has more rows than its own result.

table [taps, 1] -> table [taps, count], with the same entries in every column.
"""

from typing import NamedTuple

from oddconv.base.sizes import choose, equal
from oddconv.kernels.cpu.compiler.native import Int32s, Variant
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View


class _Job(NamedTuple):
    column: Int32s
    table: Int32s
    out_rows: int


def _stretch(v: Variant, job: _Job, tap: int) -> None:
    for i in range(job.out_rows):
        job.table[tap * job.out_rows + i] = job.column[tap]


def stretched(plan: Plan, table: View, out_rows: int) -> View:
    """Record a table of `out_rows` outputs, from one that has as many or just one."""
    taps, given = table.shape
    is_same = equal(given, out_rows)
    with plan.when(equal(is_same, 0)):
        wide = plan.temporary((taps, out_rows), "int32")
        plan.launch(_stretch, Variant(), _Job(table, wide, out_rows), tasks=taps, work=taps * out_rows)
    return View.dense(choose(is_same, table.start, wide.start), (taps, out_rows), "int32")
