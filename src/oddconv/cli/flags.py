"""Flags that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

ModelPath: TypeAlias = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An ONNX or Paddle model, or a folder with one.")
]
SampleInputs: TypeAlias = Annotated[
    list[str] | None, typer.Argument(metavar="[INPUT...]", help="As for run. By default, random ones are made up.")
]
Threads: TypeAlias = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="CPU threads. By default ODDCONV_THREADS, or all.")
]


def _flag(panel: str, metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


_image, _cloud, _voxel = (functools.partial(_flag, panel) for panel in ("Images", "Point clouds", "Voxels"))

Columns: TypeAlias = Annotated[int | None, _cloud("N", "Values per point of a .bin file.")]
Decimal: TypeAlias = Annotated[str | None, _cloud(".|,", "The decimal mark of numbers that are stored as text.")]
Dtype: TypeAlias = Annotated[str | None, _cloud("TYPE", "The type of a .bin file's values. By default float32.")]
Fields: TypeAlias = Annotated[str | None, _cloud("NAME,...", "Names for a table's first columns, as in id,x,y,z.")]


@dataclasses.dataclass(frozen=True)
class InputOptions:
    """How files become a model's inputs, as typed: each field is the flag of its name."""

    resize: Annotated[str | None, _image("HxW", "Height and width. By default the model's, if it fixes them.")] = None
    channels: Annotated[str | None, _image("rgb|bgr|gray", "Channel order. By default rgb, or gray for one.")] = None
    pixel_max: Annotated[float | None, _image("VALUE", "White, before --mean and --std: 1 (default) or 255.")] = None
    mean: Annotated[str | None, _image("A,B,C", "Subtracted from each channel, in the order of --channels.")] = None
    std: Annotated[str | None, _image("A,B,C", "Then each channel is divided by this.")] = None
    columns: Columns = None
    dtype: Dtype = None
    fields: Fields = None
    decimal: Decimal = None
    origin: Annotated[str | None, _cloud("X,Y,Z", "Subtracted from every point first, in float64.")] = None
    features: Annotated[str | None, _cloud("NAME,...", "The model's channels. By default the first fields.")] = None
    voxel_size: Annotated[str | None, _voxel("X,Y,Z", "A voxel's sides; one number for a cube.")] = None
    bounds: Annotated[str | None, _voxel("X0,Y0,Z0,X1,Y1,Z1", "The grid's corners. By default the cloud's.")] = None
    max_voxels: Annotated[int | None, _voxel("N", "Keep at most this many voxels.")] = None
    max_points: Annotated[int | None, _voxel("N", "Average only a voxel's first N points. SECOND uses 5.")] = None
    index_order: Annotated[str | None, _voxel("zyx|xyz", "The axes of the model's indices. By default zyx.")] = None


def with_input_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's parameter `reading` by a flag for each field of `InputOptions`."""
    flags = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=field.type)
        for field in dataclasses.fields(InputOptions)
    ]
    own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "reading"]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        reading = InputOptions(**{flag.name: arguments.pop(flag.name) for flag in flags})
        command(**arguments, reading=reading)

    wrapper.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
    return wrapper


def spelling(field: str) -> str:
    """The flag for a field of `InputOptions`: `voxel_size` is `--voxel-size`."""
    return "--" + field.replace("_", "-")


def names(text: str | None) -> list[str] | None:
    """A flag's list of names."""
    return None if text is None else [name.strip() for name in text.split(",")]


def numbers(field: str, text: str, *counts: int) -> tuple[float, ...]:
    """A flag's list of numbers, which must have one of the lengths `counts`."""
    try:
        values = tuple(float(word) for word in text.strip("[]() ").replace(",", " ").split())
    except ValueError:
        values = ()
    if len(values) not in counts or not all(abs(value) < float("inf") for value in values):
        raise ValueError(
            f"{spelling(field)} needs {' or '.join(map(str, counts))} numbers separated by commas, got {text!r}"
        )
    return values
