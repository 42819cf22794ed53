"""The `Rulebook` node: a sparse layer's output sites, and the table [taps, outputs] of the row that each tap reads."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array, Shape
from oddconv.base.grouping import check_inside
from oddconv.base.sizes import assuming, equal, least, most
from oddconv.base.window import Window
from oddconv.kernels.cpu.runtime.views import View
from oddconv.models import schema
from oddconv.models.nodes.record import Given, Inferred, NodeRecord
from oddconv.models.nodes.shared import common, geometry, guards
from oddconv.models.nodes.shared.common import INT32, INT64
from oddconv.models.nodes.shared.inference import axis_of
from oddconv.models.nodes.shared.keys import Columns, distinct_sites, end_of, find_rows, keys_of
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.nodes.shared.native_sites import ANY_MEMORY, remember_origin, sites_input
from oddconv.models.nodes.shared.repeats import RepeatedRows, with_every_row
from oddconv.models.nodes.shared.sites import batch_size, check_sites
from oddconv.models.nodes.shared.step import NodeStep
from oddconv.models.onnx_tools.assertions import require_all
from oddconv.models.onnx_tools.builder import Builder
from oddconv.models.schema import RulebookAttributes
from oddconv.ops import rulebook
from oddconv.ops.bounds import gaps
from oddconv.ops.sites import Geometry, Sites
from oddconv.sparse.sites import build


def check(given: Given, attrs: RulebookAttributes) -> None:
    geometry.check_window(given, attrs, ranks=(1, 2, 3, 4), extra=attrs.output_padding)
    if len(given) != (4 if attrs.kind == "inverse" else 2):
        raise ValueError(f"targets and target_extent are for the inverse kind, which needs both; got {list(given)}")


def infer(given: Given, attrs: RulebookAttributes) -> Inferred:
    coords = given["coords"]
    window = geometry.window(attrs, attrs.kernel_shape)
    rows = {"submanifold": axis_of(coords, 0), "inverse": axis_of(given.get("targets", coords), 0)}.get(attrs.kind)
    table = (ir.DataType.INT32, (window.taps, rows))
    return [table, (coords.dtype, (rows, 1 + window.rank)), (ir.DataType.INT64, (1 + window.rank,))]


class RulebookStep(NodeStep[RulebookAttributes]):
    fresh = False

    def __init__(self, node: ir.Node, attrs: RulebookAttributes) -> None:
        super().__init__(node, attrs)
        window = geometry.window(self.attrs, self.attrs.kernel_shape)
        self._geometry = Geometry.of(self.attrs.kind, window, self.attrs.output_padding or 0)

    def run(self, *arrays: Array) -> Sequence[Array | RepeatedRows]:
        for coords in arrays[0::2]:
            check_sites(coords)
        extents = [geometry.split_extent(extent, len(self._geometry.kernel_size)) for extent in arrays[1::2]]
        declared = extents[0][0]
        batch = batch_size(declared, *arrays[0::2])
        sites, *targets = (
            Sites(coords, (batch, *grid)) for coords, (_, grid) in zip(arrays[0::2], extents, strict=True)
        )
        made, book = build(sites, self._geometry, targets[0] if targets else None, bool(self.attrs.lenient))
        table = book.array
        if self.attrs.lenient == schema.EVERY_ROW and not book.has_distinct_sources:
            centre = rulebook.centre_tap(self._geometry.kind, self._geometry.kernel_size)
            table = with_every_row(table, sites, centre)
        if self._geometry.kind in rulebook.MAKE_SITES:
            if self.attrs.lenient == schema.EVERY_ROW and not len(made.array):
                check_inside(sites.array, sites.grid)
            return table, made.array, np.array([declared, *self._geometry.out_size(sites.grid[1:])], np.int64)
        out = targets[0] if targets else sites
        return table, out.array, np.array([declared, *out.grid[1:]], np.int64)


def lower(b: Builder, given: Given, attrs: RulebookAttributes) -> Sequence[ir.Value]:
    """Find the output sites, compute the input cell that each of their taps reads, and look those cells up."""
    kind = attrs.kind
    w = geometry.window(attrs, attrs.kernel_shape)
    reads_finer = kind in ("submanifold", "strided")
    w = w.centred() if kind == "submanifold" else w
    sites = _columns_on_grid(b, given["coords"], given["extent"], w.rank, attrs.lenient)
    if kind in ("submanifold", "inverse"):
        coords = given.get("targets", given["coords"])
        extent = given.get("target_extent", given["extent"])
        outputs = _columns_on_grid(b, coords, extent, w.rank, attrs.lenient) if kind == "inverse" else sites
    else:
        batch, *grid = common.entries(b, b.Cast(given["extent"], to=INT64), 1 + w.rank)
        out_grid = _out_grid(b, grid, w, attrs)
        reached, exact = _linked(b, sites, w, not reads_finer)
        box = guards.numbered(b, [end_of(b, sites[0], [1]), *out_grid])
        outputs = distinct_sites(b, reached, keys_of(b, reached, box[1:], *exact))
        coords = b.CastLike(b.Concat(*(b.Unsqueeze(column, [1]) for column in outputs), axis=1), given["coords"])
        extent = common.vector(b, [batch, *out_grid])
    _, *bounds = guards.numbered(b, [end_of(b, column, [1]) for column in sites])  # sites may pass the extent
    read, exact = _linked(b, outputs, w, reads_finer)
    table = find_rows(b, common.row_major(b, sites, bounds), keys_of(b, read, bounds, *exact), not attrs.lenient)
    if kind == "submanifold" and attrs.lenient:
        table = b.Where(~w.displacements().any(1, keepdims=True), common.arange(b, b.Shape(sites[0])), table)
    return b.Cast(table, to=INT32), coords, extent


def _columns_on_grid(b: Builder, coords: ir.Value, extent: ir.Value, rank: int, lenient: int) -> Columns:
    """Split coords into columns. A site outside the grid stops the run, as it does in a loaded model.

    If `lenient`, one may lie past the far end.
    """
    wide = guards.coordinates(b, coords)
    inside = b.GreaterOrEqual(wide, 0)
    if not lenient:
        ends = b.Cast(extent, to=INT64)
        inside = b.And(inside, b.Or(b.Less(wide, ends), b.Less(ends, 0)))  # a batch size of -1 is no limit
    wide = require_all(b, wide, inside, "sites must lie inside the grid")
    return [b.Gather(wide, axis, axis=1) for axis in range(1 + rank)]


def _linked(b: Builder, columns: Columns, w: Window, upwards: bool) -> tuple[Columns, list[ir.Value]]:
    """The coordinates [taps, n] of the cell that each tap links each site to, and conditions for the link to exist.

    `upwards` maps to the finer grid (site * stride + tap), where every link exists. Otherwise it maps to the coarser
    grid, where a link exists only if the stride divides exactly.
    """
    moved = [columns[0]]
    exact = []
    for column, taps, stride in zip(columns[1:], w.displacements().T[:, :, None], w.stride, strict=True):
        if upwards:
            moved.append(b.Add(b.Mul(column, stride), taps))
        else:
            moved.append(b.Div(distance := b.Sub(column, taps), stride))
            exact.append(b.Equal(b.Mod(distance, stride), 0))
    return moved, exact


def _out_grid(b: Builder, grid: list[ir.Value], w: Window, attrs: RulebookAttributes) -> list[ir.Value]:
    extras = geometry.output_padding(attrs.output_padding, w.rank)
    axes = zip(grid, w.pad_begin, w.pad_end, w.span, w.stride, extras, strict=True)
    if attrs.kind == "strided":
        return [b.Div(b.Add(n, begin + end - span + s), s) for n, begin, end, span, s, _ in axes]
    return [b.Add(b.Mul(n, s), span + extra - begin - end - s) for n, begin, end, span, s, extra in axes]


def native(n: NativeNode, given: Given, attrs: RulebookAttributes) -> Sequence[ir.Value]:
    from oddconv.kernels.cpu.rulebook.every_row import group_rows
    from oddconv.kernels.cpu.rulebook.keys import write_integers
    from oddconv.kernels.cpu.rulebook.merge import Layer, record

    w = geometry.window(attrs, attrs.kernel_shape)
    w = w.centred() if attrs.kind == "submanifold" else w
    coords = sites_input(n, "coords", given["coords"], w.rank)
    targets = sites_input(n, "targets", given["targets"], w.rank) if "targets" in given else None
    batch, size = _read_extent(n, given, "extent", w.rank)
    out_size = _out_size(n, given, attrs, w, size)
    fits = (most(*out_size) <= np.iinfo(coords.dtype).max) | _are_equal(out_size, size)
    n.plan.require(fits, f"the output grid {gaps(w.rank)} does not fit {coords.dtype} indices", *out_size)
    layer = Layer(attrs.kind, w, coords.dtype, batch, size, out_size, lenient=min(attrs.lenient, 1))
    made = record(n.plan, layer, coords, targets, ANY_MEMORY)
    groups: tuple[View, ...] = ()
    if attrs.lenient == schema.EVERY_ROW:
        groups = group_rows(n.plan, made.sources, made.table, rulebook.centre_tap(attrs.kind, w.kernel))
    if made.sites is None:
        table, *grouped = n.finish(made.table, *groups)
        out_coords = given.get("targets", given["coords"])
        out_extent = given.get("target_extent", given["extent"])
    else:
        if attrs.lenient == schema.EVERY_ROW:
            message = f"coords lie outside the grid {gaps(w.rank)}; drop such sites or enlarge the shape"
            n.plan.require((made.sites.shape[0] > 0) | equal(made.is_past_the_end, 0), message, *size)
        extent = n.plan.output("extent", (1 + w.rank,), "int64")
        write_integers(n.plan, extent.start, (batch, *out_size))
        table, out_coords, out_extent, *grouped = n.finish(made.table, made.sites, extent, *groups)
    remember_origin(table, w.taps, given["coords"], tuple(grouped))
    return table, out_coords, out_extent


def _read_extent(n: NativeNode, given: Given, name: str, rank: int) -> tuple[int, Shape]:
    """`geometry.split_extent` in a plan."""
    value = given[name]
    if value.dtype in (ir.DataType.INT8, ir.DataType.INT16):
        value = n.b.Cast(value, to=INT64)
        value.dtype = ir.DataType.INT64
    extent = n.input(name, value, (1 + rank,))
    if extent.dtype not in ("int32", "int64"):
        raise ValueError(f"its {name} must hold signed integers, got {value.dtype}")
    batch, *size = (n.plan.read(extent, index) for index in range(1 + rank))
    message = f"{name} must be a batch size and {rank} positive grid sizes, got {gaps(1 + rank)}"
    n.plan.require((batch >= -1) & (least(*size) > 0), message, batch, *size)
    return batch, tuple(size)


def _out_size(n: NativeNode, given: Given, attrs: RulebookAttributes, w: Window, size: Shape) -> Shape:
    """The output's grid in a plan, with the check that it suits the window and the input's grid."""
    extra = geometry.output_padding(attrs.output_padding, w.rank)
    if any(extra) and attrs.kind != "transposed":
        raise ValueError(f"output_padding {extra} applies to transposed layers only")
    if attrs.kind == "submanifold":
        return size
    grid = gaps(w.rank)
    if attrs.kind == "inverse":
        _, out_size = _read_extent(n, given, "target_extent", w.rank)
        with assuming():
            coarse = w.output_size(out_size)
        message = f"an inverse layer cannot restore the grid {grid} from the grid {grid}"
        n.plan.require(_are_equal(coarse, size), message, *out_size, *size)
        return out_size
    with assuming():
        out_size = w.output_size(size) if attrs.kind == "strided" else w.transposed_size(size, extra)
    message = f"kernel size {w.kernel} with padding {w.pad_begin + w.pad_end} leaves no output of the grid {grid}"
    n.plan.require(least(*out_size) > 0, message, *size)
    return out_size


def _are_equal(first: Shape, second: Shape) -> int:
    return least(*map(equal, first, second))


RECORD = NodeRecord(schema.RULEBOOK, check=check, infer=infer, step=RulebookStep, lower=lower, native=native)
