"""The demo's table of layers."""

from collections.abc import Sequence
from typing import NamedTuple

from oddconv.cli.terminal import print_table
from oddconv.dispatch.options import thread_count
from oddconv.dispatch.registry import Choice
from oddconv.ops.rulebook import RulebookProblem
from oddconv.ops.sparse_conv import SparseConvProblem


class LayerTiming(NamedTuple):
    name: str
    voxels: int | None
    kernel: str
    seconds: float


def title(choice: Choice) -> str:
    """What a sparse kernel was asked to do, in a few words."""
    problem = choice.problem
    if isinstance(problem, RulebookProblem):
        return f"rulebook, {problem.kind} {'x'.join(map(str, problem.window.kernel))}"
    assert isinstance(problem, SparseConvProblem)
    return f"convolution {problem.channels} -> {problem.out_channels}"


def print_layers(layers: Sequence[LayerTiming]) -> None:
    total = LayerTiming(f"total, threads: {thread_count()}", None, "", sum(layer.seconds for layer in layers))
    rows = [
        [name, "" if voxels is None else f"{voxels:,}", kernel, f"{seconds * 1e3:.2f}"]
        for name, voxels, kernel, seconds in (*layers, total)
    ]
    print()
    print_table(["layer", "voxels", "kernel", "ms"], rows, right=["voxels", "ms"])
