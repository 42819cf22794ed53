"""Ordering a graph into steps, with as few ONNX Runtime segments as its dependencies allow."""

from collections import defaultdict

import onnx_ir as ir

from oddconv.models.nodes.record import records
from oddconv.models.nodes.shared.step import Step
from oddconv.models.onnx_tools import graphs
from oddconv.models.runner import segments

_RANDOM = (
    "RandomNormal",
    "RandomUniform",
    "RandomNormalLike",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
    "Dropout",
)


def results(graph: ir.Graph) -> list[ir.Value]:
    """The values that the graph returns, taken from before the `Identity` that each output has."""
    return [value for output in graph.outputs for value in graphs.reads(output.producer())]  # type: ignore[arg-type]


def schedule(model: ir.Model) -> list[Step]:
    """Group a graph's nodes into steps, in the order in which they run.

    Even stages hold standard nodes and odd ones ours. Each node joins the earliest stage that can have it.

    Standard nodes that depend on no input have no stage. Each segment that needs one gets a copy, which lets
    ONNX Runtime fold it and pack the result.
    """
    body = [node for node in model.graph if not any(value.is_graph_output() for value in node.outputs)]
    stage_of: dict[ir.Value, int] = dict.fromkeys(model.graph.inputs, 0)
    stages: dict[int, list[ir.Node]] = defaultdict(list)
    for node in body:
        earlier = [stage_of[value] for value in graphs.reads(node) if value in stage_of]
        if earlier or graphs.is_ours(node) or node.op_type in _RANDOM or any(True for _ in graphs.subgraphs(node)):
            stage = max(earlier, default=0)
            stage += stage % 2 != graphs.is_ours(node)
            stages[stage].append(node)
            stage_of.update(dict.fromkeys(node.outputs, stage))
    own = {node: _own_step(node) for node in body if graphs.is_ours(node)}
    needed = [*results(model.graph), *(value for step in own.values() for value in step.reads)]
    derived = [value for value in needed if value not in stage_of and graphs.constant(value) is None]
    crossing = {
        *needed,
        *(v for n, each in stages.items() for node in each for v in graphs.reads(node) if stage_of.get(v, n) != n),
    }
    steps: list[Step] = []
    for stage in range(max(stages, default=0) + 1):
        extra = derived if stage == 0 else []
        if stage % 2:
            steps += [own[node] for node in stages[stage]]
        elif stages[stage] or extra:
            writes = [value for node in stages[stage] for value in node.outputs if value in crossing]
            steps.append(_segment(body, stages[stage], list(dict.fromkeys(writes + extra)), stage_of))
    segments.connect([step for step in steps if isinstance(step, segments.Segment)], model)
    return steps


def _own_step(node: ir.Node) -> Step:
    record = records()[node.op_type]
    return record.step(node, graphs.typed_attributes(node, record.definition))


def _segment(
    body: list[ir.Node], members: list[ir.Node], writes: list[ir.Value], stage_of: dict[ir.Value, int]
) -> segments.Segment:
    """The segment that runs `members`, with the nodes of `body` that compute their constant inputs."""
    used = list(dict.fromkeys(value for node in members for value in graphs.reads(node)))
    fixed = graphs.upstream(value for value in (*used, *writes) if value not in stage_of)
    inside = {*members, *(value.producer() for value in fixed)} - {None}
    reads = [value for value in used if value in stage_of and value.producer() not in inside]
    return segments.Segment([node for node in body if node in inside], reads, writes)
