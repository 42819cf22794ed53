"""Building a model: its ONNX file and its library."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from oddconv.kernels.cpu.compiler import tasks
from oddconv.kernels.cpu.compiler.jit import Source
from oddconv.kernels.cpu.runtime import machine, planner
from oddconv.native import linking, tables
from oddconv.native.graph import BuiltGraph, Lowered, built_graph
from oddconv.native.objects import compile_for
from oddconv.native.targets import Target

Progress = Callable[[str, int, int], None]  # takes what is being done, and how many of how many steps are finished


class Built(NamedTuple):
    model: bytes
    library: bytes
    nodes: int  # those that run in the library
    lowered: list[Lowered]


def build(path: str | os.PathLike[str], target: Target, progress: Progress = lambda *_: None) -> Built:
    """Build anything that `oddconv.load` opens, and return the contents of both files."""
    linking.require_linker()
    with machine.forced(target.machine):
        graph = built_graph(path)
    with tempfile.TemporaryDirectory(prefix="oddconv-") as scratch:
        files = write_parts(graph, target, Path(scratch), progress)
        return Built(graph.content, linking.link(Path(scratch), files, target), len(graph.nodes), graph.lowered)


def write_parts(graph: BuiltGraph, target: Target, folder: Path, progress: Progress = lambda *_: None) -> list[str]:
    """Write all of a library that depends on the model. Returns the names of the files to compile and link."""
    nodes = [tables.Assembled.of(node) for node in graph.nodes]
    entries = list(dict.fromkeys(job.entry for node in nodes for job in node.assembly.jobs))
    sources = [Source(planner.advance, "planner.advance"), *map(tasks.source, entries)]
    steps = len(sources) + 1  # the last is linking
    symbols = []
    for done, source in enumerate(sources):
        progress(f"compiling {source.label} for {target.name}", done, steps)
        symbol, content = compile_for(source, target)
        (folder / f"{symbol}.o").write_bytes(content)
        symbols.append(symbol)
    progress("linking", len(sources), steps)
    written = tables.Tables(nodes, dict(zip(entries, symbols[1:], strict=True)), symbols[0], graph.identity)
    (folder / "numbers.h").write_text(tables.numbers_header())
    (folder / "tables.c").write_text(written.source)
    (folder / tables.BLOB).write_bytes(written.blob)
    return ["tables.c", *(f"{symbol}.o" for symbol in dict.fromkeys(symbols))]
