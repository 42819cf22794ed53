"""What `convert` and `build` share to check their result against its source."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from oddconv.base.checks import Array
from oddconv.cli.flags import InputOptions
from oddconv.cli.inputs import read_inputs
from oddconv.cli.terminal import say

if TYPE_CHECKING:
    from oddconv.models import Model
    from oddconv.models.comparison import Differences

CheckedInputs: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(metavar="[INPUT...]", help="To check the result on. By default an inputs.npz beside the model."),
]
Tolerance: TypeAlias = Annotated[
    float | None,
    typer.Option(help="The error allowed, as a share of a tensor's largest value: 0.001, or 0.01 in float16."),
]


def samples_beside(model: "Model", path: Path) -> dict[str, Array]:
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


def verdict(result: "Differences | None") -> str:
    """What a comparison found. None is a model that was only loaded."""
    if result is None:
        return "It loads, but its results are unchecked; name an INPUT to check them."
    ending = ", once near ties are settled alike." if result.settled_ties else "."
    return f"On the sample it matches the source to {result.error:.1e} of each output's largest value{ending}"
