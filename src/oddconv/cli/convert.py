"""`oddconv convert`: any model that we open, as an ONNX file for other runtimes."""

from pathlib import Path
from typing import Annotated

import typer

import oddconv
from oddconv.cli.checking import CheckedInputs, Tolerance, samples_beside, verdict
from oddconv.cli.flags import InputOptions, ModelPath, with_input_flags
from oddconv.cli.inputs import parse_source, read_inputs
from oddconv.io.files import check_output, whole_file


@with_input_flags
def convert(
    model: ModelPath,
    output: Annotated[Path, typer.Argument(metavar="OUT.onnx", help="The file to write.")],
    inputs: CheckedInputs = None,
    keep_ops: Annotated[bool, typer.Option("--keep-ops", help="Write oddconv nodes, not standard ones.")] = False,
    tolerance: Tolerance = None,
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
    feeds = read_inputs(source, inputs or [], reading).arrays or samples_beside(source, path)
    if not feeds and tolerance is not None:
        raise ValueError("--tolerance needs an INPUT to compare the models on")
    content = conversion.convert(model, keep_ops=keep_ops)
    if feeds:
        result = comparison.verify(model, content, feeds, tolerance)
    else:
        comparison.open_converted(content)
        result = None
    with whole_file(output, protected) as temporary:
        temporary.write_bytes(content)
    print(f"wrote {output} ({len(content):,} bytes). {verdict(result)}")
