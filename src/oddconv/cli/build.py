"""`oddconv build`: any model that we open, as an ONNX file and a library that ONNX Runtime runs with no Python."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import oddconv
from oddconv.base.checks import Array
from oddconv.cli.checking import CheckedInputs, Tolerance, samples_beside, verdict
from oddconv.cli.flags import InputOptions, ModelPath, with_input_flags
from oddconv.cli.inputs import parse_source, read_inputs
from oddconv.cli.terminal import say

if TYPE_CHECKING:
    from oddconv.native.building import Built
    from oddconv.native.graph import Lowered


@with_input_flags
def build(
    model: ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    inputs: CheckedInputs = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="x86-64-v2, x86-64-v3, x86-64-v4 or aarch64. By default this machine."),
    ] = None,
    tolerance: Tolerance = None,
    *,
    reading: InputOptions,
) -> None:
    """Build a model and our kernels for onnxruntime, to run from C++."""
    from oddconv.models.comparison import check_tolerance
    from oddconv.models.importers.reading import locate
    from oddconv.models.importers.sources import model_files
    from oddconv.native import building, folder, linking
    from oddconv.native.example import example
    from oddconv.native.targets import target_named

    processor = target_named(target)
    check_tolerance(tolerance)
    linking.require_linker()
    source = oddconv.load(model)
    path = locate(model)
    protected = [path, *model_files(path), *(parse_source(source, argument).path for argument in inputs or [])]
    folder.check_folder(output, protected)
    feeds = read_inputs(source, inputs or [], reading).arrays
    if feeds:
        source.run(feeds)  # so that a bad input is refused before the wait
    elif processor.runs_here:
        feeds = samples_beside(source, path)
    if tolerance is not None and not (feeds and processor.runs_here):
        raise ValueError("--tolerance needs an INPUT to compare the models on, and a target that this machine runs")

    built = building.build(model, processor, lambda doing, done, total: say(f"[{done + 1}/{total}] {doing}"))
    _warn_of(built.lowered)
    if processor.runs_here:
        checked = _check(model, built, feeds, tolerance)
    else:
        checked = f"It is unchecked, since this machine cannot run {processor.name}."
    files = {
        folder.MODEL: built.model,
        linking.LIBRARY: built.library,
        folder.EXAMPLE: example(source.inputs, feeds).encode(),
    }
    folder.write_folder(output, files, protected)
    nodes = f"{built.nodes} node{'s' * (built.nodes != 1)}"
    print(f"wrote {', '.join(files)} in {output}, with {nodes} in the library, for {processor.name}. {checked}")


def _warn_of(lowered: Sequence["Lowered"]) -> None:
    for reason in dict.fromkeys(each.reason for each in lowered):
        labels = [each.label for each in lowered if each.reason == reason]
        listed = ", ".join(labels[:3]) + f" and {len(labels) - 3} more" * (len(labels) > 3)
        say(f"warning: {listed} will run as standard ONNX, which is slower: {reason}")


def _check(model: Path, built: "Built", feeds: Mapping[str, Array], tolerance: float | None) -> str:
    """Load the library from a path of its own: a process that opens one path twice gets the first library again."""
    from oddconv.models import comparison
    from oddconv.native.linking import LIBRARY

    with tempfile.TemporaryDirectory(prefix="oddconv-") as scratch:
        library = Path(scratch, LIBRARY)
        library.write_bytes(built.library)
        if feeds:
            return verdict(comparison.verify(model, built.model, feeds, tolerance, library))
        comparison.open_converted(built.model, library)
        return verdict(None)
