"""Deformable attention, backward, with no atomics and no partial sums.

grad [N, Q, heads * D] and the operands of `forward` -> gradients in the shapes of value, locations and weights.

For the locations and the weights, a task owns a run of queries. For the values, it owns one head of one level of one
image, which no other sample can reach, and goes through all the queries in order.
"""

from typing import NamedTuple

from oddconv.dispatch.binding import Bound, Call, Run, serve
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
from oddconv.kernels.cpu.compiler.native import Floats, Variant, address, prefetch, registers
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.simd.vector import fma, load_part, splat, store_part, total
from oddconv.ops.attention import ATTENTION, AttentionProblem

_AHEAD = 2 * QUERIES  # a query's rows are too far apart for the processor to guess


class _Slopes(NamedTuple):
    source: Source
    value: Rows
    grad: Rows
    locations_grad: Floats  # either may be null
    weights_grad: Floats


class _Scratch(NamedTuple):
    samples: Samples


def _slopes(v: Variant, job: _Slopes, index: int, scratch: _Scratch) -> None:
    s = job.source
    t = scratch.samples
    met = registers(splat(v, 0))
    image, run = divmod(index, -(-s.queries // QUERIES))
    per_head = s.level_count * s.points
    set_levels(s, t, 0, s.level_count)
    for query in range(run * QUERIES, min((run + 1) * QUERIES, s.queries)):
        fetch(v, s, t, image, query, 0, s.heads * per_head, 0)
        locate(v, t, s.heads * per_head)
        place = (image * s.queries + query) * s.heads * per_head
        for head in range(s.heads):
            values = row_at(job.value, image, 0) + head * s.channels
            grads = row_at(job.grad, image, query) + head * s.channels
            rows = registers(values)
            for i in range(head * per_head, (head + 1) * per_head):
                for corner in range(CORNERS):
                    rows[corner], met[corner] = (
                        corner_row(s, t, corner * t.step + i, values, job.value.step),
                        splat(v, 0),
                    )
                for c in range(0, s.channels, v.lanes):
                    grad = load_part(v, grads + c, s.channels - c)
                    for corner in range(CORNERS):
                        met[corner] = fma(load_part(v, rows[corner] + c, s.channels - c), grad, met[corner])
                across, down = splat(v, t.x[i]), splat(v, t.y[i])
                upper_slope, lower_slope = met[1] - met[0], met[3] - met[2]
                upper, lower = fma(upper_slope, across, met[0]), fma(lower_slope, across, met[2])
                if address(job.weights_grad):
                    job.weights_grad[place + i] = total(fma(lower - upper, down, upper))
                if address(job.locations_grad):
                    along_x = total(fma(lower_slope - upper_slope, down, upper_slope))
                    job.locations_grad[2 * (place + i)] = along_x * t.scale[i] * t.width[i]
                    job.locations_grad[2 * (place + i) + 1] = total(lower - upper) * t.scale[i] * t.height[i]


class _Spread(NamedTuple):
    source: Source
    grad: Rows
    pixels: int
    value_grad: Floats


def _spread(v: Variant, job: _Spread, index: int, scratch: _Scratch) -> None:
    s = job.source
    t = scratch.samples
    image, head = divmod(index // s.level_count, s.heads)
    level = index % s.level_count
    step = s.heads * s.channels
    first_sample = (head * s.level_count + level) * s.points
    sizes = s.levels + 3 * level
    sums = job.value_grad + (image * job.pixels * step + head * s.channels)
    for pixel in range(sizes[2], sizes[2] + sizes[0] * sizes[1]):
        for c in range(0, s.channels, v.lanes):
            store_part(v, sums + (pixel * step + c), splat(v, 0), s.channels - c)
    set_levels(s, t, level, 1)
    for first in range(0, s.queries, QUERIES):
        count = min(s.queries - first, QUERIES)
        for i in range(count):
            fetch(v, s, t, image, first + i, first_sample, s.points, i * s.points)
            prefetch(row_at(s.locations, image, first + i + _AHEAD) + 2 * first_sample)
            prefetch(row_at(s.weights, image, first + i + _AHEAD) + first_sample)
        locate(v, t, count * s.points)
        for i in range(count):
            grads = row_at(job.grad, image, first + i) + head * s.channels
            for c in range(0, s.channels, v.lanes):
                left = s.channels - c
                grad = load_part(v, grads + c, left)
                prefetch(grads + (_AHEAD * job.grad.step + c))
                for sample in range(i * s.points, (i + 1) * s.points):
                    for corner in range(CORNERS):
                        pixel = t.pixel[corner * t.step + sample]
                        weight = splat(v, t.weight[corner * t.step + sample])
                        if pixel >= 0:
                            target = sums + (pixel * step + c)
                            store_part(v, target, fma(grad, weight, load_part(v, target, left)), left)


class Blended(Bound[AttentionProblem]):
    name = "blended"

    def __init__(self, spec: AttentionProblem, target: None) -> None:
        self._v = samples.variant(spec)._replace(vectors=1)

    def reshape(self, call: Call[AttentionProblem]) -> Run:
        p = call.problem
        v = self._v
        program = Program(call, self._v)
        source = samples.source(program)
        grad = samples.rows(program, "grad")
        grads = {
            name: program.output(name, call.layouts[name].shape, halves=name == "value", rewritten=True)
            for name in sorted(call.wanted)
        }
        if call.wanted - {"value"}:
            slopes = _Slopes(
                source=source,
                value=samples.rows(program, "value"),
                grad=grad,
                locations_grad=grads.get("locations"),
                weights_grad=grads.get("weights"),
            )
            scratch = _Scratch(samples.samples(p.heads * p.levels * p.points))
            tasks = p.batch * -(-p.queries // QUERIES)
            program.launch(_slopes, v, slopes, tasks=tasks, work=16 * p.work, scratch=scratch)
        if "value" in grads:
            spread = _Spread(source=source, grad=grad, pixels=p.pixels, value_grad=grads["value"])
            scratch = _Scratch(samples.samples(QUERIES * p.points))
            tasks = p.batch * p.heads * p.levels
            program.launch(_spread, v, spread, tasks=tasks, work=16 * p.work, scratch=scratch)
        return lambda operands: program(operands, shapes=samples.shapes_of(call, operands))


serve(ATTENTION.gradient, Blended)
