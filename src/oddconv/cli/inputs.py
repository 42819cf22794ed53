"""From the INPUT arguments of a command to the arrays that a model takes."""

import contextlib
import dataclasses
import os
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.cli.flags import InputOptions, names, numbers, spelling
from oddconv.cli.precision import cast, check_rounding
from oddconv.io import Cloud, VoxelSettings, read_cloud, read_image
from oddconv.io.files import reading
from oddconv.io.formats import FORMAT_OPTIONS, load_arrays
from oddconv.io.images import IMAGE_SUFFIXES
from oddconv.io.names import XYZ, find_field
from oddconv.io.voxels import select_features
from oddconv.models.samples import sparse_inputs

if TYPE_CHECKING:
    from oddconv.models import Model, TensorInfo

_Kind = Literal["arrays", "image", "points", "voxels"]
_NUMPY_SUFFIXES = (".npy", ".npz")
_IMAGE_FLAGS = ("resize", "channels", "pixel_max", "mean", "std")
_CLOUD_FLAGS = ("origin", "features")
_VOXEL_FLAGS = ("voxel_size", "bounds", "max_voxels", "max_points", "index_order")


class Source(NamedTuple):
    """A file, and the input that it is for if the user named one."""

    path: Path
    name: str | None = None


@dataclasses.dataclass
class Feed:
    """The arrays for one run of a model, and what was learnt while reading them."""

    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)  # for `Model.run`
    extras: dict[str, Array] = dataclasses.field(default_factory=dict)  # what ties the outputs to a cloud's points
    notes: list[str] = dataclasses.field(default_factory=list)  # what was made of each file
    dropped: int = 0  # points without a position


def read_inputs(model: "Model", arguments: Sequence[str], options: InputOptions) -> Feed:
    """Read `FILE` and `NAME=FILE` arguments for one run."""
    sources = [parse_source(model, argument) for argument in arguments]
    feed = read_sources(model, sources, options)
    refuse_idle_flags(model, sources, options)
    return feed


def parse_source(model: "Model", argument: str) -> Source:
    """Parse one `FILE` or `NAME=FILE` argument."""
    for info in model.inputs:
        if argument.startswith(f"{info.name}="):
            return Source(Path(argument[len(info.name) + 1 :]).expanduser(), info.name)
    name, equals, path = argument.partition("=")
    if equals and not Path(argument).exists() and Path(path).exists():
        raise ValueError(f"the model has no input named {name!r}; it takes {_listed(model.inputs)}")
    return Source(Path(argument))


def read_sources(model: "Model", sources: Sequence[Source], options: InputOptions) -> Feed:
    """Read files into a model's inputs. Those that name their input go first; each other takes the first that fits."""
    feed = Feed()
    infos = {info.name: info for info in model.inputs}
    for source in sorted(sources, key=lambda source: (source.name is None, not _has_named_arrays(model, source))):
        if not source.path.is_file():
            raise ValueError(f"the input {source.path} {'is not a file' if source.path.exists() else 'does not exist'}")
        free = [infos[source.name]] if source.name else [i for i in model.inputs if i.name not in feed.arrays]
        kind = _kind(model, source)
        if kind == "arrays":
            loaded = _arrays(source, model, free)
            arrays = {name: _placed(array, infos[name], model, options) for name, array in loaded.items()}
        elif kind == "image":
            arrays = _image(source.path, free, options, feed)
        elif kind == "points":
            arrays = _points(source.path, free, options, feed)
        else:
            arrays = _voxels(source.path, model, options, feed)
        for name, array in arrays.items():
            if name in feed.arrays:
                raise ValueError(f"the input {name!r} is given twice; to run files one by one, give -o a folder/")
            feed.arrays[name] = cast(array, infos[name])
    return feed


def suffixes_for(model: "Model") -> set[str]:
    """The file suffixes that could hold an input of this model."""
    clouds = sparse_inputs(model) or any(map(_takes_points, model.inputs))
    images = any(_channel_axis(info) for info in model.inputs)
    return {*_NUMPY_SUFFIXES, *(FORMAT_OPTIONS if clouds else ()), *(IMAGE_SUFFIXES if images else ())}


def refuse_idle_flags(model: "Model", sources: Iterable[Source], options: InputOptions) -> None:
    """Refuse a flag that applies to none of the files."""
    idle = {name for name, value in vars(options).items() if value is not None}
    by_kind = {
        "arrays": ("origin",) if _takes_only_points(model) else (),
        "image": _IMAGE_FLAGS,
        "points": _CLOUD_FLAGS,
        "voxels": _CLOUD_FLAGS + _VOXEL_FLAGS,
    }
    for source in sources:
        if not idle:
            return
        kind = _kind(model, source)
        idle -= {*by_kind[kind], *(() if kind == "arrays" else format_flags(source.path))}
    if idle:
        raise ValueError(f"{', '.join(map(spelling, sorted(idle)))} would have no effect on these inputs; leave it out")


def format_flags(path: Path) -> tuple[str, ...]:
    """The flags that tell how to parse this cloud."""
    return FORMAT_OPTIONS.get(path.suffix.lower(), ())


def open_cloud(path: Path, options: InputOptions) -> Cloud:
    """Read a cloud with those of the flags that apply to its format."""
    flags = format_flags(path)
    fields = names(options.fields) if "fields" in flags else None
    dtype = options.dtype if "dtype" in flags else None
    return read_cloud(path, columns=options.columns, decimal=options.decimal, fields=fields, dtype=dtype)


def describe_cloud(cloud: Cloud) -> str:
    dropped = f", after dropping {cloud.dropped:,} with NaN or infinite coordinates" if cloud.dropped else ""
    return f"{len(cloud.points):,} points{dropped}"


def _kind(model: "Model", source: Source) -> _Kind:
    """How to read a file: as plain arrays, an image, a cloud's points, or a cloud to be voxelised."""
    suffix = source.path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return "image"
    if suffix in _NUMPY_SUFFIXES and (source.name or _has_named_arrays(model, source)):
        return "arrays"
    if source.name is None and sparse_inputs(model):
        return "voxels"
    return "arrays" if suffix in _NUMPY_SUFFIXES else "points"


def _has_named_arrays(model: "Model", source: Source) -> bool:
    """Whether this is an `.npz` file keyed by the model's input names."""
    if not os.path.isfile(source.path):  # opening a pipe would hang
        return False
    damaged = OSError, ValueError, NotImplementedError, zipfile.BadZipFile
    with contextlib.suppress(*damaged), zipfile.ZipFile(source.path) as archive:
        return any(f"{info.name}.npy" in archive.namelist() for info in model.inputs)
    return False


def _arrays(source: Source, model: "Model", free: Sequence["TensorInfo"]) -> dict[str, Array]:
    """The arrays of an `.npy` or `.npz` file, by the name of the model input that each is for."""
    with reading(source.path, "NumPy arrays") as file:
        loaded = load_arrays(file)
    if isinstance(loaded, np.ndarray):
        if len(free) != 1:
            raise ValueError(f"say which input {file} is for, as NAME={file}; the model takes {_listed(model.inputs)}")
        return {free[0].name: loaded}
    wanted = [info.name for info in (free if source.name else model.inputs) if info.name in loaded]
    if wanted:
        return {name: loaded[name] for name in wanted}
    if len(loaded) == 1 and (source.name or (len(free) == 1 and "arr_0" in loaded)):
        return {free[0].name: next(iter(loaded.values()))}
    raise ValueError(
        f"{file} holds {', '.join(loaded) or 'nothing'}, but the model takes {_listed(model.inputs)}; "
        "key the arrays by those names, or give a file of one array as NAME=FILE"
    )


def _placed(array: Array, info: "TensorInfo", model: "Model", options: InputOptions) -> Array:
    """Apply `--origin` and the rounding check to an array that could hold points. Any other is returned as it is."""
    if not _takes_points(info) or array.ndim not in (2, 3) or array.dtype.kind not in "iuf":
        return array
    axis = -2 if _channels_first(info) else -1
    rows = np.moveaxis(array, axis, -1)
    movable = _takes_only_points(model)
    if movable and options.origin is not None:
        rows = _shifted(rows, options.origin)
    if rows.shape[-1] >= 3:
        way_out = "give --origin {}" if movable else "subtract an origin first, such as {}, or give --origin a cloud"
        check_rounding(rows[..., :3].reshape(-1, 3), XYZ, info, way_out, surely_points=False)
    return np.moveaxis(rows, -1, axis)


def _channel_axis(info: "TensorInfo") -> int | None:
    """The channel axis, -3 or -1, of an input that could be an image. None if it could not."""
    if info.shape is None:
        return -3
    if len(info.shape) not in (3, 4):
        return None
    known = [axis for axis in (-3, -1) if info.shape[axis] == 3] or [a for a in (-3, -1) if info.shape[a] == 1]
    return known[0] if known else None if isinstance(info.shape[-3], int) else -3


def _image(path: Path, free: Sequence["TensorInfo"], options: InputOptions, feed: Feed) -> dict[str, Array]:
    """Read an image for the first free input that could take one, in that input's size and layout."""
    info = next((info for info in free if _channel_axis(info)), None)
    if info is None:
        raise ValueError(f"no input is left for the image {path}: {_left(free)}")
    shape = [n if isinstance(n, int) else None for n in info.shape or (None,) * 4]
    last = _channel_axis(info) == -1
    count, height, width = (shape[-1], *shape[-3:-1]) if last else shape[-3:]
    if options.resize is not None:
        if not (sides := re.fullmatch(r"(\d+)(?:[xX, ](\d+))?", options.resize)):
            raise ValueError(f"--resize needs HEIGHTxWIDTH, as in 480x640, got {options.resize!r}")
        height = int(sides[1])
        width = int(sides[2] or sides[1])
    integral = info.dtype is not None and info.dtype.kind in "iu"
    pixel_max = (255 if integral else 1) if options.pixel_max is None else options.pixel_max
    mean = numbers("mean", options.mean or "0", 1, 3)
    std = numbers("std", options.std or "1", 1, 3)
    if max(mean) > pixel_max > 0:
        raise ValueError(f"--mean {options.mean} lies above white, which is {pixel_max:g}; add --pixel-max 255")
    channels = (options.channels or ("gray" if count == 1 else "rgb")).lower()
    size = None if height is None or width is None else (height, width)
    image = read_image(path, size=size, channels=channels, mean=mean, std=std, pixel_max=pixel_max)
    feed.notes.append(f"{path}: {channels} at {image.shape[1]}x{image.shape[2]}, as {info.name}")
    image = image.transpose(1, 2, 0) if last else image
    return {info.name: (image.round() if integral else image)[(None,) * (len(shape) - 3)]}


def _cloud(path: Path, options: InputOptions, feed: Feed) -> Cloud:
    cloud = open_cloud(path, options)
    feed.dropped += cloud.dropped
    if options.origin is None:
        return cloud
    return dataclasses.replace(cloud, points=_shifted(cloud.points, options.origin))


def _shifted(points: Array, origin: str) -> Array:
    if points.shape[-1] < 3:
        raise ValueError(f"--origin needs points of x, y and z, got the shape {points.shape}")
    shifted = points.astype(np.float64)
    shifted[..., :3] -= numbers("origin", origin, 3)
    return shifted


def _voxel_settings(model: "Model", options: InputOptions) -> VoxelSettings:
    return VoxelSettings.from_metadata(
        model.metadata,
        voxel_size=None if options.voxel_size is None else numbers("voxel_size", options.voxel_size, 1, 3),
        bounds=None if options.bounds is None else numbers("bounds", options.bounds, 6),
        max_voxels=options.max_voxels,
        max_points=options.max_points,
        features=names(options.features),
        index_order=options.index_order,
    )


def _takes_points(info: "TensorInfo") -> bool:
    return info.shape is not None and len(info.shape) in (2, 3) and (info.dtype is None or info.dtype.kind == "f")


def _takes_only_points(model: "Model") -> bool:
    return len(model.inputs) == 1 and _takes_points(model.inputs[0])


def _channels_first(info: "TensorInfo") -> bool:
    """Whether an input of points is [1, C, n]."""
    _, *sides = info.shape or (None,)
    before, after = sides if len(sides) == 2 else (None, None)
    return isinstance(before, int) and (not isinstance(after, int) or after > before)


def _points(path: Path, free: Sequence["TensorInfo"], options: InputOptions, feed: Feed) -> dict[str, Array]:
    """A cloud as it is, for a model that takes [n, C], [1, n, C] or [1, C, n]."""
    cloud = _cloud(path, options, feed)
    info = next(filter(_takes_points, free), None)
    if info is None or info.shape is None:
        raise ValueError(f"no input is left for the point cloud {path}: {_left(free)}")
    transposed = _channels_first(info)
    channels = info.shape[-2 if transposed else -1]
    chosen = names(options.features)
    rows = select_features(cloud.points, cloud.fields, chosen, channels if isinstance(channels, int) else None)
    check_rounding(rows, _fields_of(cloud, chosen, rows), info, _shift_advice(options))
    feed.notes.append(f"{path}: {describe_cloud(cloud)}, as {info.name}")
    feed.extras["point_kept"] = cloud.kept
    return {info.name: (rows.T if transposed else rows)[(None,) * (len(info.shape) - 2)]}


def _voxels(path: Path, model: "Model", options: InputOptions, feed: Feed) -> dict[str, Array]:
    """Voxelise a cloud into a sparse model's features and indices."""
    pair = sparse_inputs(model)
    assert pair and pair[0].shape and pair[1].shape
    features, indices = pair
    channels = pair[0].shape[1]
    transposed = pair[1].shape[1] != 4
    cloud = _cloud(path, options, feed)
    settings = _voxel_settings(model, options)
    voxels = settings.apply(cloud, channels if isinstance(channels, int) else None)
    reached = tuple((voxels.indices[:, 1:].max(0, initial=0) + 1).tolist())
    if model.grid is not None and np.greater(reached, model.grid[1:]).any():
        raise ValueError(
            f"{path} spans {reached} voxels ({settings.index_order}), but the model's grid is {tuple(model.grid[1:])}; "
            "check --voxel-size, --bounds and --index-order"
        )
    if len(cloud.points) and not len(voxels.indices):
        low, high = (",".join(f"{value:.10g}" for value in f(cloud.points[:, :3], 0)) for f in (np.min, np.max))
        raise ValueError(
            f"no point of {path} falls in a voxel: they span {low} to {high}; check --bounds, --origin and --max-voxels"
        )
    fields = _fields_of(cloud, settings.features, voxels.features)
    check_rounding(voxels.features, fields, features, _shift_advice(options))
    left_out = int((voxels.voxel_of_point < 0).sum()) - cloud.dropped
    note = f"{path}: {describe_cloud(cloud)}; {len(voxels.indices):,} voxels with the features {', '.join(fields)}"
    feed.notes.append(note + (f"; {left_out:,} points are outside the bounds or the cap" if left_out else ""))
    feed.extras |= {"voxel_of_point": voxels.voxel_of_point, "voxel_indices": voxels.indices}
    return {features.name: voxels.features, indices.name: voxels.indices.T if transposed else voxels.indices}


def _fields_of(cloud: Cloud, chosen: Sequence[str] | None, features: Array) -> Sequence[str]:
    """What each of the features is, in the cloud's spelling."""
    places = {name: find_field(cloud.fields, name) for name in chosen or cloud.fields[: features.shape[1]]}
    return [name if (place := places[name]) is None else cloud.fields[place] for name in chosen or places]


def _shift_advice(options: InputOptions) -> str:
    return "give --origin {}" if options.origin is None else "add {} to --origin"


def _left(free: Sequence["TensorInfo"]) -> str:
    return f"the model takes {_listed(free)}" if free else "to run files one by one, give -o a folder/"


def _listed(infos: Sequence["TensorInfo"]) -> str:
    return "; ".join(map(str, infos)) or "no inputs"
