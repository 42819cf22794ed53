"""The stored format: the inputs, outputs and attributes of each ONNX node in the `oddconv` domain.

docs/onnx-nodes.md says what each node computes, and the `nodes` package implements it. This module imports only the
standard library, so that `oddconv.torch` can export without the runner's dependencies.

A released version never changes its meaning, and anything new takes a new `VERSION`. Versions have only added, so
an earlier file opens as it is, once `first_version` has confirmed that it holds nothing newer than it declares.

    1   The nodes without a `since`
    2   `DeformAttention`
    3   `Neighbours`, `Cells`, and `SparsePool` with `mode` "sum"
    4   `BoxOverlap`, `RotatedNMS`, `Rulebook` with `lenient` 2,
        `Voxelize`, `DynamicVoxelize`, `DynamicScatter`,
        `FarthestPoints`, `NearestPoints`, `PointsWithin` and `GatherRows`
"""

import functools
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Final, Generic, Literal, NamedTuple, TypeAlias, TypeVar, get_args, get_origin

DOMAIN = "oddconv"
FIRST_VERSION = 1
VERSION = 4  # the newest; a file is written in the lowest that has its nodes

EVERY_ROW: Final = 2  # the `lenient` of a `Rulebook` whose layers count every row of a site that repeats
# (attribute, value) -> version, for the values that are newer than their node
CHOICES_SINCE: dict[tuple[str, object], int] = {("mode", "sum"): 3, ("lenient", EVERY_ROW): 4}

# PyTorch's export writes deformable attention in standard nodes. They start by transposing value, locations and weights
# into these orders, and end in a `Transpose` whose metadata has the number of levels under this key.
ATTENTION_ORDERS = ((0, 2, 3, 1), (3, 0, 2, 1, 4, 5), (3, 0, 2, 1, 4))
ATTENTION_MARK = "oddconv.attention_levels"
# A grid's value that is off every image. It replaces NaN and infinity, for which `GridSample` may read a pixel.
ATTENTION_OUTSIDE = 3.0

Flag: TypeAlias = Literal[0, 1]
Integers: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Attributes:
    """The attributes of a node, a field for each. This base has none.

    A field without a default is required, and a `Literal` lists the values that a file may hold.
    """


A = TypeVar("A", bound=Attributes)
A_co = TypeVar("A_co", bound=Attributes, covariant=True)


class AttributeRule(NamedTuple):
    """What a file may hold for one attribute."""

    kind: type  # int, float, str, or tuple for a list
    choices: tuple[int | str, ...]  # empty if any value will do
    item: type | None = None  # of a list: int or float

    @classmethod
    def of(cls, annotation: object) -> "AttributeRule":
        if isinstance(kind := get_origin(annotation) or annotation, type):
            return cls(kind, (), *get_args(annotation)[:1])
        choices = get_args(annotation)
        return cls(type(choices[0]), choices)


@dataclass(frozen=True)
class Definition(Generic[A_co]):
    """The signature of one node. The first `required` of its inputs must be given."""

    op_type: str
    inputs: tuple[str, ...]
    required: int
    outputs: tuple[str, ...]
    attributes: type[A_co]
    since: int = FIRST_VERSION

    @property
    def symbol(self) -> str:
        """The name that `torch.onnx.ops.symbolic` takes."""
        return f"{DOMAIN}::{self.op_type}"

    @functools.cached_property
    def rules(self) -> dict[str, AttributeRule]:
        """The type and choices of each attribute."""
        return {field.name: AttributeRule.of(field.type) for field in fields(self.attributes)}

    @functools.cached_property
    def defaults(self) -> dict[str, object]:
        """The value of each attribute that a file may leave out."""
        return {field.name: field.default for field in fields(self.attributes) if field.default is not MISSING}


def first_version(op_type: str, attributes: Mapping[str, object]) -> int:
    """The lowest version of the domain that has this node with these attribute values.

    >>> first_version("SparsePool", {"mode": "max"}), first_version("SparsePool", {"mode": "sum"})
    (1, 3)
    """
    choices = [(name, value) for name, value in attributes.items() if isinstance(value, str | int)]
    return max([DEFINITIONS[op_type].since, *(CHOICES_SINCE.get(choice, 0) for choice in choices)])


@dataclass(frozen=True, kw_only=True)
class WindowAttributes(Attributes):
    """A sliding window. An empty list means what it does in ONNX's `Conv`: 1 or 0 on every axis."""

    strides: Integers = ()
    pads: Integers = ()
    dilations: Integers = ()
    kernel_shape: Integers


@dataclass(frozen=True, kw_only=True)
class ConvAttributes(WindowAttributes):
    """The window of a dense convolution, whose weight gives the kernel's size, and its ReLU."""

    kernel_shape: Integers = ()
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET"
    relu: Flag = 0


@dataclass(frozen=True, kw_only=True)
class DeformConvAttributes(ConvAttributes):
    """`offset_layout` says how the offsets' channels are ordered, and whether the mask is packed after them."""

    group: int = 1
    offset_group: int = 1
    border: Literal["zeros", "edge"] = "zeros"
    offset_layout: Literal["pairs", "pairs_mask", "planes_mask"] = "pairs"
    mask_sigmoid: Flag = 0


DEFORM_CONV = Definition(
    "DeformConv", ("x", "weight", "offset", "bias", "mask", "residual"), 3, ("y",), DeformConvAttributes
)


@dataclass(frozen=True, kw_only=True)
class AggregateAttributes(WindowAttributes):
    group: int = 1
    offset_scale: float = 1.0
    remove_center: Flag = 0
    channels_last: Flag = 0


DEFORM_AGGREGATE = Definition("DeformAggregate", ("x", "offset", "mask"), 3, ("y",), AggregateAttributes)
DEFORM_ATTENTION = Definition(
    "DeformAttention", ("value", "shapes", "locations", "weights"), 4, ("y",), Attributes, since=2
)


@dataclass(frozen=True, kw_only=True)
class TransposedAttributes(ConvAttributes):
    group: int
    output_padding: Integers = ()
    output_shape: Integers = ()


DEPTHWISE_CONV_TRANSPOSE = Definition(
    "DepthwiseConvTranspose", ("x", "weight", "bias", "residual"), 2, ("y",), TransposedAttributes
)


@dataclass(frozen=True, kw_only=True)
class RulebookAttributes(WindowAttributes):
    """`lenient` accepts sites that repeat or lie past the grid's far end. With `EVERY_ROW`, duplicates all count."""

    kind: Literal["submanifold", "strided", "transposed", "inverse"]
    output_padding: Integers = ()
    lenient: Literal[0, 1, 2] = 0


RULEBOOK = Definition(
    "Rulebook",
    ("coords", "extent", "targets", "target_extent"),
    2,
    ("table", "out_coords", "out_extent"),
    RulebookAttributes,
)


@dataclass(frozen=True, kw_only=True)
class NeighboursAttributes(Attributes):
    """`offsets` is a flattened array [taps, rank]."""

    rank: int
    offsets: Integers


NEIGHBOURS = Definition("Neighbours", ("coords", "targets"), 1, ("table",), NeighboursAttributes, since=3)


@dataclass(frozen=True, kw_only=True)
class CellsAttributes(Attributes):
    """`cell` is the output's spacing on each axis, and `offsets` a flattened array [taps, rank]."""

    cell: Integers
    offsets: Integers = ()


CELLS = Definition("Cells", ("coords",), 1, ("out_coords",), CellsAttributes, since=3)


@dataclass(frozen=True, kw_only=True)
class SparseConvAttributes(Attributes):
    group: int = 1
    relu: Flag = 0


SPARSE_CONV = Definition(
    "SparseConv", ("features", "weight", "table", "bias", "residual"), 3, ("y",), SparseConvAttributes
)


@dataclass(frozen=True, kw_only=True)
class SparsePoolAttributes(Attributes):
    mode: Literal["max", "average", "sum"]


SPARSE_POOL = Definition("SparsePool", ("features", "table"), 2, ("y",), SparsePoolAttributes)
COALESCE = Definition("Coalesce", ("coords", "features"), 2, ("out_coords", "y"), Attributes)
SPARSE_ADD = Definition(
    "SparseAdd", ("coords", "features", "other_coords", "other_features"), 4, ("out_coords", "y"), Attributes
)


@dataclass(frozen=True, kw_only=True)
class ToDenseAttributes(Attributes):
    channels_last: Flag = 0
    lenient: Flag = 0


TO_DENSE = Definition("ToDense", ("coords", "features", "extent"), 3, ("y",), ToDenseAttributes)


@dataclass(frozen=True, kw_only=True)
class BoxOverlapAttributes(Attributes):
    paired: Flag = 0


BOX_OVERLAP = Definition("BoxOverlap", ("a", "b"), 2, ("areas",), BoxOverlapAttributes, since=4)
ROTATED_NMS = Definition("RotatedNMS", ("boxes", "threshold"), 2, ("kept",), Attributes, since=4)


@dataclass(frozen=True, kw_only=True)
class GridAttributes(Attributes):
    """A grid of voxels. Each list has a value for each axis, in the order of the points' columns (x, y, z)."""

    origin: Floats
    voxel_size: Floats
    grid: Integers


@dataclass(frozen=True, kw_only=True)
class VoxelizeAttributes(GridAttributes):
    max_voxels: int
    max_points: int


@dataclass(frozen=True, kw_only=True)
class DynamicScatterAttributes(Attributes):
    mode: Literal["max", "average", "sum"]


VOXELIZE = Definition(
    "Voxelize", ("points",), 1, ("voxels", "cells", "counts", "voxel_of_point"), VoxelizeAttributes, since=4
)
DYNAMIC_VOXELIZE = Definition("DynamicVoxelize", ("points",), 1, ("cells",), GridAttributes, since=4)
DYNAMIC_SCATTER = Definition(
    "DynamicScatter",
    ("coords", "features"),
    2,
    ("out_coords", "y", "voxel_of_point", "counts"),
    DynamicScatterAttributes,
    since=4,
)


@dataclass(frozen=True, kw_only=True)
class SearchAttributes(Attributes):
    k: int


FARTHEST_POINTS = Definition("FarthestPoints", ("points", "picks", "counts"), 2, ("rows",), Attributes, since=4)
NEAREST_POINTS = Definition(
    "NearestPoints",
    ("points", "queries", "counts", "query_counts"),
    2,
    ("rows", "distances"),
    SearchAttributes,
    since=4,
)
POINTS_WITHIN = Definition(
    "PointsWithin",
    ("points", "queries", "radius", "counts", "query_counts", "hollow"),
    3,
    ("rows",),
    SearchAttributes,
    since=4,
)
GATHER_ROWS = Definition("GatherRows", ("features", "rows", "weights"), 2, ("y",), Attributes, since=4)


@dataclass(frozen=True, kw_only=True)
class ViewDtypeAttributes(Attributes):
    """`source` and `to` are ONNX's `TensorProto.DataType` numbers."""

    source: int
    to: int


VIEW_DTYPE = Definition("ViewDtype", ("x",), 1, ("y",), ViewDtypeAttributes)

# These two only mark row counts for the loader, which removes them (`graph.sizes`). They have no record in `nodes`.
COUNT = Definition("Count", ("x",), 1, ("count",), Attributes)
ANY_ROWS = Definition("AnyRows", ("x",), 1, ("y",), Attributes)

DEFINITIONS: dict[str, Definition[Attributes]] = {
    item.op_type: item for item in list(globals().values()) if isinstance(item, Definition)
}
