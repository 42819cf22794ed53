"""Sites that repeat, in a table: the first row of a site stands for it, and a row is its own centre tap.

sorted keys [n] -> the distinct keys [d], each one's first row [d], and where its rows start among the keys [d + 1].
These tasks run only if some site repeats.
"""

from typing import NamedTuple

from oddconv.base.sizes import choose
from oddconv.kernels.cpu.compiler.native import Int32s, Int64s, Variant
from oddconv.kernels.cpu.rulebook.keys import SENTINELS, KeyWidth, Numbers, write_sentinels
from oddconv.kernels.cpu.rulebook.site_keys import Keys
from oddconv.kernels.cpu.runtime.plan import Plan
from oddconv.kernels.cpu.runtime.views import View

_ROW_WORK = 32  # multiply-adds in the time that a row takes


class _Job(NamedTuple):
    keys: Numbers
    rows: Int32s
    length: int
    distinct_keys: Numbers
    first_rows: Int32s
    starts: Int32s
    counts: Int64s  # [2]: the distinct sites, and those of them that repeat


def _keep_first(v: Variant, job: _Job, index: int) -> None:
    distinct = 0
    repeated = 0
    previous = -1
    for i in range(job.length):
        key = job.keys[i]
        if key != previous:
            job.distinct_keys[distinct] = key
            job.first_rows[distinct] = job.rows[i]
            job.starts[distinct] = i
            distinct += 1
            repeated += job.keys[i + 1] == key
        previous = key
    write_sentinels(v, job.distinct_keys + distinct)
    job.starts[distinct] = job.length
    job.counts[0] = distinct
    job.counts[1] = repeated


class FirstRows(NamedTuple):
    """Sites with their repeats set apart. If none repeats, `distinct` is `every`, and the last two fields are 0."""

    every: Keys
    distinct: Keys  # only the first row of each site
    starts: int  # the address of int32 [distinct + 1]: where each site's rows start in `every`
    repeated: int  # the sites that have several rows


def first_rows(plan: Plan, width: KeyWidth, keys: Keys) -> FirstRows:
    """Record the dropping of every key that equals the one before it."""
    room = keys.length + SENTINELS
    with plan.when(keys.repeats):
        job = _Job(
            keys=keys.keys,
            rows=keys.rows,
            length=keys.length,
            distinct_keys=width.temporary(plan, room),
            first_rows=plan.temporary((room,), "int32").start,
            starts=plan.temporary((room,), "int32").start,
            counts=plan.temporary((2,), "int64"),
        )
        for v in width.variants(plan):
            plan.launch(_keep_first, Variant(v.dtype), job, tasks=1, work=keys.length * _ROW_WORK)
        length = plan.read(job.counts, 0)
        repeated = plan.read(job.counts, 1)
    distinct = Keys(
        keys=choose(keys.repeats, job.distinct_keys, keys.keys),
        rows=choose(keys.repeats, job.first_rows, keys.rows),
        length=choose(keys.repeats, length, keys.length),
        repeats=0,
    )
    return FirstRows(keys, distinct, job.starts, repeated)


class _Centre(NamedTuple):
    entries: Int32s
    rows: int


def _read_itself(v: Variant, job: _Centre, index: int) -> None:
    for row in range(job.rows):
        job.entries[row] = row


def own_centres(plan: Plan, table: View, centre: int) -> None:
    """Record that every row reads itself through the tap `centre`."""
    plan.launch(_read_itself, Variant(), _Centre(table.part(0, centre, 1), table.shape[1]), tasks=1, work=0)
