"""`oddconv bench`: where a model's time goes, beside plain onnxruntime's."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import oddconv
from oddconv.base.checks import Array
from oddconv.cli.flags import InputOptions, ModelPath, SampleInputs, Threads, with_input_flags
from oddconv.cli.inputs import read_inputs
from oddconv.cli.terminal import describe, print_table
from oddconv.dispatch.options import thread_count
from oddconv.models.samples import sample_inputs

_NAME_WIDTH = 60


@with_input_flags
def bench(
    model: ModelPath,
    inputs: SampleInputs = None,
    runs: Annotated[int, typer.Option(min=1, metavar="N", help="Timed runs. The median is shown.")] = 10,
    threads: Threads = None,
    *,
    reading: InputOptions,
) -> None:
    """Time a model node by node, beside plain onnxruntime where that can load it."""
    with oddconv.options(threads=threads):
        loaded = oddconv.load(model)
        feeds = read_inputs(loaded, inputs or [], reading).arrays
        if made_up := not feeds:
            feeds = sample_inputs(loaded)
        try:
            ours = _median(lambda: loaded.run(feeds), runs)
        except ValueError as error:
            raise ValueError(f"{error}. The inputs were made up; give real ones") if made_up else error from None
        steps = list(zip(*(loaded.profile(feeds) for _ in range(runs)), strict=True))
        times = [statistics.median(timing.seconds for timing in step) for step in steps]
        rows = [
            [first.name[:_NAME_WIDTH], first.op, first.kernel, f"{seconds * 1e3:.3f}", f"{seconds / sum(times):.0%}"]
            for (first, *_), seconds in zip(steps, times, strict=True)
        ]
        shapes = ", ".join(f"{name} {tuple(array.shape)}" for name, array in feeds.items())
        print(f"{'made-up inputs' if made_up else 'inputs'}: {shapes}; threads: {thread_count()}\n")
        print_table(["node", "op", "kernel", "ms", "share"], rows, right=["ms", "share"])
        print(f"\noddconv      {ours * 1e3:.3f} ms\nonnxruntime  {_plain(model, feeds, runs, ours)}")


def _median(run: Callable[[], object], runs: int) -> float:
    """The median time of `runs` calls, in seconds, after one untimed call that compiles and allocates."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _plain(model: Path, feeds: dict[str, Array], runs: int, ours: float) -> str:
    """The report's line for plain onnxruntime on the same file: its time, or why it cannot run it."""
    from oddconv.models.importers.reading import locate
    from oddconv.models.onnx_tools.runtime import Session

    session = Session(str(locate(model)), plain=True)
    try:
        seconds = _median(lambda: session.run(None, feeds), runs)
    except ValueError as error:
        return f"cannot run this file ({describe(error)[:160]})"
    return f"{seconds * 1e3:.3f} ms, which is {seconds / ours:.2f} times ours"
