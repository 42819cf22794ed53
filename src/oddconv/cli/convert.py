"""`oddconv convert`: any model that we open, as an ONNX file for other runtimes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import oddconv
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
    *,
    reading: InputOptions,
) -> None:
    """Write a model as standard ONNX, which plain onnxruntime runs."""
    from oddconv.models import conversion
    from oddconv.models.reading import locate
    from oddconv.models.runtime import Session
    from oddconv.models.sources import model_files

    if output.suffix.lower() != ".onnx":
        raise ValueError(f"the output needs a name that ends in .onnx, got {str(output)!r}")
    source, path = oddconv.load(model), locate(model)
    protected = [path, *model_files(path), *(parse_source(source, argument).path for argument in inputs or [])]
    check_output(output, protected)
    feeds = read_inputs(source, inputs or [], reading).arrays or _samples_beside(source, path)
    expected = source.run(feeds) if feeds else None
    content = conversion.convert(model, keep_ops=keep_ops)
    with whole_file(output, protected) as temporary:
        temporary.write_bytes(content)
        if keep_ops:
            run = oddconv.load(temporary).run
        else:
            session = Session(content, plain=True)
            session.open()

            def run(inputs: Any) -> dict[str, Any]:
                names = [info.name for info in source.outputs]
                return dict(zip(names, session.run(names, inputs), strict=True))

        if expected is None:
            verdict = "It loads, but its results are unchecked; name an INPUT to check them."
        else:
            worst, faults = conversion.differences(expected, run(feeds))
            if faults:
                raise ValueError(f"the converted model gives other results, so it was not written: {'; '.join(faults)}")
            verdict = f"On the sample it matches the source to {worst:.1e} of each output's largest value."
    print(f"wrote {output} ({len(content):,} bytes). {verdict}")


def _samples_beside(model: "Model", path: Path) -> dict[str, Any]:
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
