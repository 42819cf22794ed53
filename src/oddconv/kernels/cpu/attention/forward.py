"""Deformable attention, forward. A task owns a run of queries, and sums each head's samples in registers.

value [N, pixels, heads, D], locations [N, Q, heads, levels, points, 2] and weights [N, Q, heads, levels, points] -> out
[N, Q, heads * D]. For each query, `samples.locate` turns the locations into four pixels and bilinear weights each.
Vectors run along D, and every output is stored once.
"""

from typing import NamedTuple

from oddconv.dispatch.binding import Call, Run, serve
from oddconv.kernels.cpu.attention import samples
from oddconv.kernels.cpu.attention.samples import (
    CORNERS,
    QUERIES,
    Rows,
    Samples,
    Source,
    corner_row,
    fetch,
    locate,
    row_at,
    set_levels,
)
from oddconv.kernels.cpu.compiler.native import Floats, Variant, prefetch, registers
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.program import Planned, Program
from oddconv.kernels.cpu.simd.vector import fma, load_part, splat, store_part
from oddconv.ops.attention import ATTENTION, AttentionProblem


class _Job(NamedTuple):
    source: Source
    value: Rows
    out: Floats


class _Scratch(NamedTuple):
    samples: Samples


@inline
def _sum(v: Variant, job: _Job, t: Samples, first: int, head: Floats, out: Floats, vectors: int, left: int) -> None:
    """Sum one head's weighted samples, for `vectors` vectors of channels, and store them.

    The left and the right corners have sums of their own, so that an addition need not wait for the last. That order
    must not depend on `vectors`, which may differ between Python and a built library.
    """
    s = job.source
    sums = registers(splat(v, 0))
    for i in range(2 * vectors):
        sums[i] = splat(v, 0)
    for sample in range(first, first + s.level_count * s.points):
        for corner in range(CORNERS):
            cell = corner * t.step + sample
            row = corner_row(s, t, cell, head, job.value.step)
            weight = splat(v, t.weight[cell])
            for u in range(vectors):
                place = 2 * u + corner % 2
                sums[place] = fma(load_part(v, row + u * v.lanes, left), weight, sums[place])
    for u in range(vectors):
        store_part(v, out + u * v.lanes, sums[2 * u] + sums[2 * u + 1], left)


def _attend(v: Variant, job: _Job, index: int, scratch: _Scratch) -> None:
    s = job.source
    t = scratch.samples
    image, run = divmod(index, -(-s.queries // QUERIES))
    per_head = s.level_count * s.points
    set_levels(s, t, 0, s.level_count)
    for query in range(run * QUERIES, min((run + 1) * QUERIES, s.queries)):
        fetch(v, s, t, image, query, 0, s.heads * per_head, 0)
        locate(v, t, s.heads * per_head)
        for i in range(0, s.heads * per_head, v.line):
            prefetch(row_at(s.locations, image, query + 1) + 2 * i)
            prefetch(row_at(s.locations, image, query + 1) + (2 * i + v.line))
            prefetch(row_at(s.weights, image, query + 1) + i)
        for head in range(s.heads):
            values = row_at(job.value, image, 0) + head * s.channels
            out = job.out + ((image * s.queries + query) * s.heads + head) * s.channels
            c = 0
            while c + v.width <= s.channels:
                _sum(v, job, t, head * per_head, values + c, out + c, v.vectors, v.lanes)
                c += v.width
            while c < s.channels:
                _sum(v, job, t, head * per_head, values + c, out + c, 1, s.channels - c)
                c += v.lanes


class Blended(Planned[AttentionProblem]):
    name = "blended"

    def __init__(self, spec: AttentionProblem, target: None) -> None:
        self._v = samples.variant(spec)

    def record(self, call: Call[AttentionProblem]) -> Program[AttentionProblem]:
        p = call.problem
        program = Program(call, self._v)
        job = _Job(
            source=samples.source(program),
            value=samples.rows(program, "value"),
            out=program.output("out", p.out_shape, halves=True),
        )
        scratch = _Scratch(samples.samples(p.heads * p.levels * p.points))
        tasks = p.batch * -(-p.queries // QUERIES)
        program.launch(_attend, self._v, job, tasks=tasks, work=8 * p.work, scratch=scratch)
        return program

    def reshape(self, call: Call[AttentionProblem]) -> Run:
        program = self.record(call)
        return lambda operands: program(operands, shapes=samples.shapes_of(call, operands))["out"]


serve(ATTENTION, Blended)
