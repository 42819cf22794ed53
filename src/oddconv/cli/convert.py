"""`oddconv convert`: any model that we open, as an ONNX file for other runtimes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import oddconv
from oddconv.base.checks import Array
from oddconv.cli.flags import InputOptions, ModelPath, with_input_flags
from oddconv.cli.inputs import parse_source, read_inputs
from oddconv.cli.terminal import say
from oddconv.io.files import check_output, whole_file

if TYPE_CHECKING:
    from oddconv.models import Model


@with_input_flags
def convert(
    model: ModelPath,
    output: Annotated[Path, typer.Argument(metavar="OUT.onnx", help="The file to write.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT...]", help="To check the result on. By default an inputs.npz beside the model."),
    ] = None,
    keep_ops: Annotated[bool, typer.Option("--keep-ops", help="Write oddconv nodes, not standard ones.")] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The error allowed, as a share of a tensor's largest value: 0.001, or 0.01 in float16."),
    ] = None,
    *,
    reading: InputOptions,
) -> None:
    """Write a model as standard ONNX, which plain onnxruntime runs."""
    from oddconv.models import comparison, conversion
    from oddconv.models.importers.reading import locate
    from oddconv.models.importers.sources import model_files

    if output.suffix.lower() != ".onnx":
        raise ValueError(f"the output needs a name that ends in .onnx, got {str(output)!r}")
    comparison.check_tolerance(tolerance)
    source = oddconv.load(model)
    path = locate(model)
    protected = [path, *model_files(path), *(parse_source(source, argument).path for argument in inputs or [])]
    check_output(output, protected)
    feeds = read_inputs(source, inputs or [], reading).arrays or _samples_beside(source, path)
    if not feeds and tolerance is not None:
        raise ValueError("--tolerance needs an INPUT to compare the models on")
    content = conversion.convert(model, keep_ops=keep_ops)
    if feeds:
        result = comparison.verify(model, content, feeds, tolerance)
        verdict = f"On the sample it matches the source to {result.error:.1e} of each output's largest value"
        verdict += ", once near ties are settled alike." if result.settled_ties else "."
    else:
        comparison.open_converted(content)
        verdict = "It loads, but its results are unchecked; name an INPUT to check them."
    with whole_file(output, protected) as temporary:
        temporary.write_bytes(content)
    print(f"wrote {output} ({len(content):,} bytes). {verdict}")


def _samples_beside(model: "Model", path: Path) -> dict[str, Array]:
    """The arrays of `inputs.npz`, unless they belong to some other model."""
    file = path.with_name("inputs.npz")
    if not file.is_file():
        return {}
    try:
        feeds = read_inputs(model, [str(file)], InputOptions()).arrays
        model.run(feeds)
    except (ValueError, TypeError):
        return {}
    say(f"checking on {file}")
    return feeds
