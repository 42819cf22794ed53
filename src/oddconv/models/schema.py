"""The ONNX nodes of the `oddconv` domain. docs/onnx-nodes.md says what each computes.

This is a stored format. A released version never changes its meaning: anything new takes a new `VERSION`,
and the loader keeps reading the old ones. This module imports nothing heavy.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DOMAIN = "oddconv"
FIRST_VERSION, VERSION = 1, 4  # a file is written in the lowest that has its nodes


@dataclass(frozen=True)
class Definition:
    """A node's inputs, of which the first `required` must be given, its outputs, and its attributes.

    An attribute maps to its default, or to a type if it has none. An empty list means what it does in
    ONNX's `Conv`: 1 or 0 on every axis.
    """

    op_type: str
    inputs: tuple[str, ...]
    required: int
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    since: int = FIRST_VERSION

    @property
    def symbol(self) -> str:
        """The name that `torch.onnx.ops.symbolic` takes."""
        return f"{DOMAIN}::{self.op_type}"


# The values that a string attribute may take.
CHOICES = {
    "auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    "border": ("zeros", "edge"),
    "kind": ("submanifold", "strided", "transposed", "inverse"),
    "mode": ("max", "average", "sum"),
    "offset_layout": ("pairs", "pairs_mask", "planes_mask"),
}
EVERY_ROW = 2  # a `Rulebook`'s `lenient`, with which its layers count every row of a site that repeats
CHOICES_SINCE = {("mode", "sum"): 3, ("lenient", EVERY_ROW): 4}  # those that are newer than their node

_WINDOW: dict[str, Any] = {"strides": (), "pads": (), "dilations": ()}

DEFORM_CONV = Definition(
    "DeformConv",
    ("x", "weight", "offset", "bias", "mask", "residual"),
    3,
    ("y",),
    {
        **_WINDOW,
        "kernel_shape": (),
        "auto_pad": "NOTSET",
        "group": 1,
        "offset_group": 1,
        "border": "zeros",
        "offset_layout": "pairs",
        "mask_sigmoid": 0,
        "relu": 0,
    },
)
DEFORM_AGGREGATE = Definition(
    "DeformAggregate",
    ("x", "offset", "mask"),
    3,
    ("y",),
    {**_WINDOW, "kernel_shape": tuple, "group": 1, "offset_scale": 1.0, "remove_center": 0, "channels_last": 0},
)
DEPTHWISE_CONV_TRANSPOSE = Definition(
    "DepthwiseConvTranspose",
    ("x", "weight", "bias", "residual"),
    2,
    ("y",),
    {
        **_WINDOW,
        "kernel_shape": (),
        "auto_pad": "NOTSET",
        "group": int,
        "output_padding": (),
        "output_shape": (),
        "relu": 0,
    },
)
DEFORM_ATTENTION = Definition("DeformAttention", ("value", "shapes", "locations", "weights"), 4, ("y",), since=2)
# An export writes that in standard nodes. They start by transposing value, locations and weights into these orders, and
# end in a `Transpose` whose metadata has the number of levels under this key.
ATTENTION_ORDERS = ((0, 2, 3, 1), (3, 0, 2, 1, 4, 5), (3, 0, 2, 1, 4))
ATTENTION_MARK = "oddconv.attention_levels"
# A grid's value that is off every image. It replaces NaN and infinity, for which `GridSample` may read a pixel.
ATTENTION_OUTSIDE = 3.0
RULEBOOK = Definition(
    "Rulebook",
    ("coords", "extent", "targets", "target_extent"),
    2,
    ("table", "out_coords", "out_extent"),
    {**_WINDOW, "kind": str, "kernel_shape": tuple, "output_padding": (), "lenient": 0},
)
NEIGHBOURS = Definition("Neighbours", ("coords", "targets"), 1, ("table",), {"rank": int, "offsets": tuple}, since=3)
CELLS = Definition("Cells", ("coords",), 1, ("out_coords",), {"cell": tuple, "offsets": ()}, since=3)
SPARSE_CONV = Definition(
    "SparseConv", ("features", "weight", "table", "bias", "residual"), 3, ("y",), {"group": 1, "relu": 0}
)
SPARSE_POOL = Definition("SparsePool", ("features", "table"), 2, ("y",), {"mode": str})
COALESCE = Definition("Coalesce", ("coords", "features"), 2, ("out_coords", "y"))
SPARSE_ADD = Definition("SparseAdd", ("coords", "features", "other_coords", "other_features"), 4, ("out_coords", "y"))
TO_DENSE = Definition("ToDense", ("coords", "features", "extent"), 3, ("y",), {"channels_last": 0, "lenient": 0})
VIEW_DTYPE = Definition("ViewDtype", ("x",), 1, ("y",), {"source": int, "to": int})
COUNT = Definition("Count", ("x",), 1, ("count",))
ANY_ROWS = Definition("AnyRows", ("x",), 1, ("y",))

DEFINITIONS = {item.op_type: item for item in list(globals().values()) if isinstance(item, Definition)}
