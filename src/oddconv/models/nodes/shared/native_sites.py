"""What the native forms of the sparse nodes share: sites as an input, and a table on its way to the layers.

Kernels are imported late, since they need Numba.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from oddconv.base.sizes import LARGEST, choose
from oddconv.kernels.cpu.runtime.views import View
from oddconv.models.nodes.shared.native import NativeNode

if TYPE_CHECKING:
    from oddconv.kernels.cpu.rulebook.inputs import SitesInput

ANY_MEMORY = LARGEST  # bytes. The library reports an allocation that fails, so a plan needs no limit of its own.

_ORIGIN = "oddconv.table_origin"


class _Origin(NamedTuple):
    taps: int
    coords: ir.Value
    groups: tuple[ir.Value, ...]  # the fields of `every_row.Groups`, if the layers count every row of a site


def sites_input(n: NativeNode, name: str, value: ir.Value, rank: int) -> "SitesInput":
    """Coordinates [n, 1 + rank], as the rulebook kernels take them."""
    from oddconv.kernels.cpu.rulebook.inputs import SitesInput

    if value.dtype not in (None, ir.DataType.INT32, ir.DataType.INT64):
        raise ValueError(f"its {name} must be int32 or int64, got {value.dtype}")
    return SitesInput.of(n.plan, name, n.input(name, value, (None, 1 + rank)))


def remember_origin(table: ir.Value, taps: int, coords: ir.Value, groups: tuple[ir.Value, ...] = ()) -> None:
    """Note on a built table what the layers that read it need besides."""
    table.meta[_ORIGIN] = _Origin(taps, coords, groups)


class LayerInputs(NamedTuple):
    """A sparse layer's features and table."""

    features: View  # with a merged row after them for each site that repeats
    table: View
    rows: int  # without those
    ends: View | None  # as in `every_row.Groups`; None if the table knows of no repeats


def layer_inputs(
    n: NativeNode, given: Mapping[str, ir.Value], channels: int | None, takes_max: bool = False
) -> LayerInputs:
    """Declare both, and check that the features belong to the table's sites. Repeats are summed unless `takes_max`."""
    from oddconv.kernels.cpu.rulebook.every_row import Groups, append_merged

    origin: _Origin | None = given["table"].meta.get(_ORIGIN)
    if origin is None:
        raise ValueError("its table must come straight from a Rulebook or a Neighbours node")
    rows = n.input("coords", origin.coords, (None, None)).shape[0]
    features = n.input("features", given["features"], (rows, channels))
    table = n.input("table", given["table"], (origin.taps, None))
    if not origin.groups:
        return LayerInputs(features, table, rows, None)
    groups = Groups(*(n.input(name, value, (None,)) for name, value in zip(Groups._fields, origin.groups, strict=True)))
    repeated = groups.ends.shape[0]
    with n.plan.when(repeated):
        extended = append_merged(n.plan, features, groups, takes_max)
    start = choose(repeated, extended.start, features.start)
    return LayerInputs(View.dense(start, extended.shape, features.dtype), table, rows, groups.ends)
