"""`oddconv run`: a model on one set of inputs, or on many files."""

import os
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import oddconv
from oddconv.base.checks import Array
from oddconv.cli.batch import run_batch
from oddconv.cli.flags import InputOptions, ModelPath, Threads, with_input_flags
from oddconv.cli.inputs import parse_source, read_inputs
from oddconv.cli.results import save_results
from oddconv.cli.terminal import print_table, say
from oddconv.io.files import check_output

_MANY = "Many inputs"


@with_input_flags
def run(
    model: ModelPath,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="An .npz keyed by input name, NAME=FILE, an image, a cloud or a folder."
        ),
    ],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="OUT", help="An .npz file, or a folder/ for one per input.")
    ] = None,
    threads: Threads = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Redo every output, even over other files.", rich_help_panel=_MANY)
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="[ADDRESS]", help="Run on Ray: here, or on the cluster at ADDRESS.", rich_help_panel=_MANY
        ),
    ] = None,
    *,
    reading: InputOptions,
) -> None:
    """Run a model on your files."""
    into_folder = output is not None and (output.endswith(("/", os.sep)) or os.path.isdir(output))
    if into_folder or any(map(os.path.isdir, inputs)):
        if output is None or (not into_folder and output.lower().endswith(".npz")):
            raise ValueError("a folder of inputs needs a folder for the outputs, as in -o OUT/")
        if not run_batch(model, inputs, Path(output), reading, threads=threads, overwrite=overwrite, ray=ray):
            raise typer.Exit(1)
    elif ray is not None or overwrite:
        raise ValueError("--ray and --overwrite apply to many inputs; give a folder for the outputs, as in -o OUT/")
    else:
        with oddconv.options(threads=threads):
            _run_once(model, inputs, None if output is None else Path(output), reading)


def _run_once(path: Path, inputs: list[str], output: Path | None, reading: InputOptions) -> None:
    from oddconv.models.importers.sources import model_files

    if output is not None and output.suffix.lower() != ".npz":
        raise ValueError(f"-o needs a name that ends in .npz, or a folder that ends in /, got {str(output)!r}")
    model = oddconv.load(path)
    files = [*model_files(path), *(parse_source(model, argument).path for argument in inputs)]
    if output is not None:
        check_output(output, files)
    feed = read_inputs(model, inputs, reading)
    for note in feed.notes:
        say(note)
    outputs = model.run(feed.arrays)
    if output is not None:
        save_results(output, feed.extras | outputs, files)
    rows = [[name, *_summary(value)] for name, value in outputs.items()]
    print_table(["output", "dtype", "shape", "min", "mean", "max"], rows, right=["min", "mean", "max"])
    say("nothing was saved; add -o OUT.npz" if output is None else f"wrote {output}")


def _summary(value: Array) -> list[str]:
    if not isinstance(value, np.ndarray | np.generic):
        return [type(value).__name__, *[""] * 4]
    if not value.size or value.dtype.kind not in "biuf":
        return [str(value.dtype), str(value.shape), *[""] * 3]
    with np.errstate(all="ignore"):
        figures = value.min(), value.mean(dtype=np.float64), value.max()
    return [str(value.dtype), str(value.shape), *(f"{float(figure):.4g}" for figure in figures)]
