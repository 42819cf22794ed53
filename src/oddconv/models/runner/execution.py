"""Running a model's steps in order, with a numbered slot for each value, which is freed after its last use."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from oddconv.dispatch.explain import recording
from oddconv.dispatch.registry import Choice
from oddconv.models.nodes.shared.step import Step
from oddconv.models.onnx_tools import graphs
from oddconv.models.runner.schedule import results, schedule


class Timing(NamedTuple):
    """The time of one step in one run. `choice` is the dispatcher's, for the steps that went through it."""

    name: str
    op: str
    kernel: str
    seconds: float
    shapes: tuple[tuple[int, ...], ...]
    choice: Choice | None


class _Instruction(NamedTuple):
    """A step, with the slots that it reads, writes, and frees once it has run."""

    step: Step
    reads: list[int]
    writes: list[int]
    frees: list[int]


class Runner:
    """Runs a graph that has been validated and simplified. It holds no state between runs, so threads may share it."""

    def __init__(self, model: ir.Model) -> None:
        steps = schedule(model)
        wanted = results(model.graph)
        touched = [[*step.reads, *step.writes] for step in steps]
        values = list(dict.fromkeys([*model.graph.inputs, *(value for each in touched for value in each), *wanted]))
        slot = {value: index for index, value in enumerate(values)}
        last_use = {value: index for index, each in enumerate(touched) for value in each}
        self._constants = [graphs.constant(value) for value in values[len(model.graph.inputs) :]]
        self._instructions = [
            _Instruction(
                step,
                [slot[value] for value in step.reads],
                [slot[value] for value in step.writes],
                [slot[value] for value in touched[index] if last_use[value] == index and value not in wanted],
            )
            for index, step in enumerate(steps)
        ]
        fresh = {value for step in steps if step.fresh for value in step.writes}
        self._results = [(slot[value], value in fresh and value not in wanted[:i]) for i, value in enumerate(wanted)]
        self.steps = tuple((step.name, step.op) for step in steps)
        for step in steps:
            step.reads = step.writes = ()  # which lets go of the graph and its weights

    def run(self, inputs: list[Any], timings: list[Timing] | None = None) -> list[Any]:
        """The graph's outputs for these inputs, both in the graph's order. Each step adds to `timings`, if given."""
        slots = inputs + self._constants
        for step, reads, writes, frees in self._instructions:
            try:
                arrays = [slots[index] for index in reads]
                arrays[:] = step.run(*arrays) if timings is None else _timed(step, arrays, timings)
            except (ValueError, TypeError):
                with graphs.blaming(step.label):
                    raise
            for index in reversed(writes):
                slots[index] = arrays.pop()
            for index in frees:
                slots[index] = None
        return [slots[index] if is_fresh else _copy(slots[index]) for index, is_fresh in self._results]


def _copy(result: Any) -> Any:
    return result.copy() if isinstance(result, np.ndarray | list | dict) else result


def _timed(step: Step, arrays: list[Any], timings: list[Timing]) -> Sequence[Any]:
    """Run a step, and append its time and the kernel that it used to `timings`."""
    with recording() as choices:
        start = time.perf_counter()
        outputs = step.run(*arrays)
        seconds = time.perf_counter() - start
    choice = choices[-1] if choices else None
    kernel = choice.kernel.name if choice else "onnxruntime" if step.op == "onnxruntime" else "numpy"
    shapes = tuple(getattr(output, "shape", ()) for output in outputs)
    timings.append(Timing(step.name, step.op, kernel, seconds, shapes, choice))
    return outputs
