"""The walk through the tree that both searches take: depth first, and into the most promising child first.

A search keeps its best k so far. It gives each child a *key*, the least of which is the most promising, and infinity
once the child is visited or can add nothing. A task owns a run of one sample's queries.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from oddconv.base.sizes import volume
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Int64s, Variant, intrinsic, lowest_bit, registers
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.point_tree import layout
from oddconv.kernels.cpu.point_tree.building import build
from oddconv.kernels.cpu.point_tree.layout import LEVELS, SHIFT, WIDTH, Tree, find_levels, first_leaf, least_of
from oddconv.kernels.cpu.point_tree.samples import Samples, first_run, owner_of, run_count, samples_of
from oddconv.kernels.cpu.runtime.plan import Plan, Task
from oddconv.kernels.cpu.runtime.views import View
from oddconv.kernels.cpu.simd.vector import bits, emit_shuffle, load, splat, store, where

_QUERIES = 64  # in a task
_QUERY_WORK = 4096  # multiply-adds in the time that a query takes


class Job(NamedTuple):
    tree: Tree
    points: Floats
    queries: Floats
    asking: Samples
    k: int
    rows: Int64s
    distances: Floats  # null for `within`
    limits: Floats  # [2], for `within`: the least squared distance, and the first that is too great


class Scratch(NamedTuple):
    keys: Floats  # [LEVELS + 1, WIDTH]: those of the node that is open on each level, and of a leaf
    distances: Floats  # [k in whole vectors], in order
    rows: Int32s  # likewise


class Search(NamedTuple):
    """What makes one search differ from the other. Each is an inlined function."""

    start: Callable[..., None]  # (v, job, scratch, centre, whether the list is the last query's): empty the list
    keys: Callable[..., Any]  # (v, job, distances, lowest rows) of a node's children -> their keys
    wanted: Callable[..., Any]  # (v, job, scratch, keys, lowest rows) -> which children could still add to the list
    visit: Callable[..., None]  # (v, job, scratch, distances, rows): add a leaf's points
    finish: Callable[..., None]  # (job, scratch, query): store the list


@intrinsic
def moved_up(first: Any, vector: Any) -> Any:
    """A vector's lanes, each one place on, behind the first lane of another."""
    picks = [0, *range(vector.lanes, 2 * vector.lanes - 1)]
    return vector, lambda builder, first, vector: emit_shuffle(builder, first, vector, picks)


@inline
def _most_promising(v: Variant, keys: Any, wanted: Any) -> int:
    """The first lane with the least key of those that are wanted, which some must be."""
    keys = where(wanted, keys, splat(v, math.inf))
    lane: int = lowest_bit(bits(keys == splat(v, least_of(keys))))
    return lane


def searching(search: Search) -> Task:
    """The function that answers a run of queries."""
    start, keys_of, wanted_of, visit, finish = search

    @inline
    def walk(v: Variant, job: Job, s: Scratch, centre: Floats, leaves: int, firsts: Int64s, top: int) -> None:
        tree = job.tree
        level = top
        number = 0  # within its level
        is_new = True
        while level <= top:
            node = firsts[level] + number
            rows = load(v, tree.lowest_rows + node * WIDTH)
            if is_new:
                store(s.keys + level * WIDTH, keys_of(v, job, layout.to_boxes(v, tree, node, centre), rows))
            keys = load(v, s.keys + level * WIDTH)
            wanted = wanted_of(v, job, s, keys, rows)
            is_new = False
            if not bits(wanted):
                level += 1
                number >>= SHIFT
                continue
            lane = _most_promising(v, keys, wanted)
            s.keys[level * WIDTH + lane] = math.inf
            if level:
                level -= 1
                number = number * WIDTH + lane
                is_new = True
            else:
                leaf = leaves + number * WIDTH + lane
                visit(v, job, s, layout.to_points(v, tree, leaf, centre), tree.rows + leaf * WIDTH)

    @inline
    def answer(v: Variant, job: Job, index: int, s: Scratch) -> None:
        sample = owner_of(job.asking, index, _QUERIES)
        begin = job.asking.starts[sample] + (index - first_run(job.asking, sample, _QUERIES)) * _QUERIES
        firsts = registers(0)
        top = find_levels(job.tree, sample, firsts)
        for query in range(begin, min(begin + _QUERIES, job.asking.starts[sample + 1])):
            start(v, job, s, job.queries + 3 * query, query > begin)
            if layout.is_finite(job.queries + 3 * query):
                walk(v, job, s, job.queries + 3 * query, first_leaf(job.tree, sample), firsts, top)
            finish(job, s, query)

    return answer


class Clouds(NamedTuple):
    """A search's row-major operands. Points are float32 or float64. Counts are int64, and both have one length."""

    points: View
    counts: View
    queries: View
    query_counts: View


def record(plan: Plan, task: Task, clouds: Clouds, rows: View, distances: View | None, limits: View | None) -> None:
    """Record a search that fills `rows` [m, k]."""
    count, k = rows.shape
    tree = build(plan, clouds.points, clouds.counts)
    asking = samples_of(plan, clouds.query_counts, count, "query_counts", "queries")
    plan.launch(
        task,
        layout.variant(clouds.points.dtype),
        Job(tree, clouds.points, clouds.queries, asking, k, rows, distances, limits),
        tasks=run_count(asking, count, _QUERIES) * (count > 0),
        work=volume((count, _QUERY_WORK + 256 * k)),
        scratch=Scratch(keys=(LEVELS + 1) * WIDTH, distances=k + WIDTH, rows=k + WIDTH),
    )
