"""From a cloud to a sparse model's features and indices, by settings that the model may store."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oddconv import sparse
from oddconv.base.checks import Array
from oddconv.io.cloud import Cloud, named_columns
from oddconv.io.names import default_fields, find_field

_METADATA_KEY = "oddconv.voxels"
_VERSION = 2


class VoxelInputs(NamedTuple):
    """A voxelised cloud, as a sparse model takes it."""

    features: Array  # [n, C], in the cloud's precision
    indices: Array  # [n, 4]: the batch, then the position in the settings' order
    voxel_of_point: Array  # for each point of the file, its row, or -1


@dataclasses.dataclass(frozen=True)
class VoxelSettings:
    """How to voxelise a point cloud into a sparse model's inputs. A model may store these in its metadata.

    It is a stored format: the fields are the keys of a JSON object. Version 2 adds the keys `max_points` and `version`.
    Settings without that cap are stored as version 1.

    Attributes:
        voxel_size: One number, or (x, y, z).
        bounds: (x0, y0, z0, x1, y1, z1); by default the grid just holds the points.
        max_voxels: The most voxels to keep, by first appearance.
        features: The fields whose means are the features; by default the cloud's first.
        index_order: The order of the indices' axes after the batch, "zyx" or "xyz".
        max_points: The most points to average in a voxel.

    >>> import numpy as np
    >>> from oddconv.io import VoxelSettings
    >>> inputs = VoxelSettings(voxel_size=1.0).apply(np.array([[0.0, 0, 0], [0.5, 0, 0], [2.0, 0, 0]]))
    >>> inputs.features.shape, inputs.indices.tolist()
    ((2, 3), [[0, 0, 0, 0], [0, 0, 0, 2]])
    """

    voxel_size: Sequence[float] | float
    bounds: Sequence[float] | None = None
    max_voxels: int | None = None
    features: Sequence[str] | None = None
    index_order: str = "zyx"
    max_points: int | None = None

    def __post_init__(self) -> None:
        if self.index_order not in ("zyx", "xyz"):
            raise ValueError(f"the index order must be zyx or xyz, got {self.index_order!r}")
        if isinstance(self.features, str) or not all(isinstance(name, str) for name in self.features or ()):
            raise ValueError(f"features must be a list of names, got {self.features!r}")

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], **overrides: Any) -> "VoxelSettings":
        """The settings stored in a model. An override of None leaves the stored value."""
        known = [field.name for field in dataclasses.fields(cls)]
        try:
            stored = json.loads(metadata.get(_METADATA_KEY, "{}"))
        except ValueError:
            stored = None
        if isinstance(stored, dict) and (version := stored.pop("version", 1)) not in range(1, _VERSION + 1):
            raise ValueError(
                f"the model's {_METADATA_KEY} has version {version!r}, but this oddconv reads 1 to {_VERSION}; "
                "upgrade oddconv"
            )
        if not isinstance(stored, dict) or not set(stored) <= set(known):
            raise ValueError(
                f"the model's {_METADATA_KEY} must be a JSON object with keys among {', '.join(known)}, "
                f"got {metadata[_METADATA_KEY]!r}"
            )
        settings = stored | {name: value for name, value in overrides.items() if value is not None}
        if "voxel_size" not in settings:
            raise ValueError(
                "the model stores no voxel settings; give those that it was trained with, as in "
                "--voxel-size 0.05,0.05,0.1 --bounds 0,-40,-3,70.4,40,1 --max-points 5"
            )
        return cls(**settings)

    def as_metadata(self) -> dict[str, str]:
        """The entry to add to an ONNX model's `metadata_props`."""
        stored = dataclasses.asdict(self)
        if self.max_points is None:
            del stored["max_points"]
        else:
            stored["version"] = _VERSION
        return {_METADATA_KEY: json.dumps(stored, default=lambda array: array.tolist())}

    def apply(self, cloud: Cloud | Array, channels: int | None = None) -> VoxelInputs:
        """Voxelise a cloud. Unless the settings name the features, they are its first `channels` fields."""
        if not isinstance(cloud, Cloud):
            cloud = Cloud.of(named_columns(np.asarray(cloud)))
        made = sparse.voxelize(
            cloud.points, self.voxel_size, bounds=self.bounds, max_voxels=self.max_voxels, max_points=self.max_points
        )
        voxel_of_point = np.full(len(cloud.kept), -1, np.int64)
        voxel_of_point[cloud.kept] = made.voxel_of_point
        axes = [0, 1, 2, 3] if self.index_order == "zyx" else [0, 3, 2, 1]
        return VoxelInputs(
            select_features(made.tensor.values, cloud.fields, self.features, channels),
            np.ascontiguousarray(made.tensor.indices[axes].T),
            voxel_of_point,
        )


def select_features(rows: Array, fields: Sequence[str], names: Sequence[str] | None, channels: int | None) -> Array:
    """Build the features [n, C] called `names`, by default the first `channels` fields, from points or voxel means."""
    names = _first_fields(fields, channels) if names is None else names
    if len(names) != (channels or len(names)):
        raise ValueError(f"the model takes {channels} features, but --features has {len(names)}: {','.join(names)}")
    features = np.stack([_feature(rows, fields, name) for name in names], 1)
    if unusable := [name for name, finite in zip(names, np.isfinite(features).all(0), strict=True) if not finite]:
        raise ValueError(
            f"the features {', '.join(unusable)} hold words, gaps, NaN or infinite values; mend the file, or choose "
            f"--features (features=) from {', '.join(fields)} and the constant 0"
        )
    return features


def _first_fields(fields: Sequence[str], channels: int | None) -> Sequence[str]:
    """The default features: the first `channels` fields. Raises if the usual features are there in another order."""
    if len(fields) < (channels or 0):
        raise ValueError(
            f"the model takes {channels} features, but the cloud has only {', '.join(fields)}; "
            "list them with --features (features=), where 0 stands for a missing one"
        )
    first = list(fields[:channels])
    usual = default_fields(max(channels or 0, 3))
    if len(usual) > 3 and first != usual and set(usual) <= set(fields):
        raise ValueError(
            f"the model's {channels} features could be {','.join(first)} or {','.join(usual)}; "
            "list them with --features (features=)"
        )
    return first


def _feature(rows: Array, fields: Sequence[str], name: str) -> Array:
    """One feature column: a field, the constant "0" or "1", or "height:SIDE"."""
    if (place := find_field(fields, name)) is not None:
        return rows[:, place]
    if name in ("0", "1"):
        return np.full(len(rows), int(name), rows.dtype)
    kind, _, side = name.partition(":")
    if kind == "height" and side.replace(".", "", 1).isdecimal() and float(side) > 0:
        return _height(rows, float(side))
    raise ValueError(
        f"the cloud has no field {name!r}; choose --features from {', '.join(fields)}, the constants 0 and 1, "
        "and height:SIDE"
    )


def _height(rows: Array, side: float) -> Array:
    """Each row's z above the lowest row in the 3 x 3 square columns of this side around it."""
    column = np.floor(rows[:, :2].astype(np.float64) / side)
    places, place_of_row = np.unique(column[:, 0] + 1j * column[:, 1], return_inverse=True)  # sorted by x, then y
    own = np.full(len(places), np.inf, rows.dtype)
    np.minimum.at(own, place_of_row, rows[:, 2])
    lowest = own
    for step in (dx + 1j * dy for dx in (-1, 0, 1) for dy in (-1, 0, 1) if dx or dy):
        found = np.searchsorted(places, places + step).clip(max=len(places) - 1)
        lowest = np.where(places[found] == places + step, np.minimum(lowest, own[found]), lowest)
    return np.asarray(rows[:, 2] - lowest[place_of_row])
