"""All that is done to coordinates, on top of two ops: looking sites up, and listing a layer's output sites."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oddconv.base.checks import Shape
from oddconv.ops.bounds import Bounds, rank_of
from oddconv.ops.indices import Indices
from oddconv.ops.sites import Sites
from oddconv.ops.table import Rulebook
from oddconv.torch.engine import holders, private
from oddconv.torch.sparse_core import custom_ops, export


def is_recorded() -> bool:
    """Whether a compiler or a tracer is at work, for which no branch may depend on the coordinates."""
    return is_compiling() or private.tracing()


def can_read() -> bool:
    """Whether a branch may depend on the coordinates all the same, as it may where `torch.compile` breaks its graph."""
    return torch.compiler.is_dynamo_compiling() or not is_recorded()


def lasting() -> AbstractContextManager[object]:
    """For what a manager keeps. A training step could not save a tensor that was made in inference mode."""
    return nullcontext() if is_compiling() or not torch.is_inference_mode_enabled() else torch.inference_mode(False)


def look_up(sites: Indices, targets: Indices | None, offsets: Shape) -> Rulebook:
    if export.active():
        return Rulebook(export.neighbours(sites.array, None if targets is None else targets.array, offsets))
    with lasting():
        table = custom_ops.neighbours({"coords": sites, "targets": targets}, {"offsets": offsets})
    return holders.from_kernel(Rulebook, table)


def cells(sites: Indices, cell: Shape, offsets: Shape = ()) -> Sites:
    """Distinct and sorted: the sites floored to multiples of `cell`, or else the multiples that `offsets` reach."""
    if export.active():
        return Sites(export.cells(sites.array, cell, offsets), ())
    made = holders.from_kernel(Indices, custom_ops.cells({"coords": sites}, {"cell": cell, "offsets": offsets}))
    return Sites(made.array, (), made.known)


def rows_of(sites: Indices, targets: Indices) -> Tensor:
    """The row of each target among the sites, or -1."""
    rows: Tensor = look_up(sites, targets, (0,) * (sites.array.shape[1] - 1)).array[0].long()
    return rows


def true_rows(mask: Tensor) -> Tensor:
    rows = mask.nonzero()[:, 0]
    if export.active():
        return export.any_rows(rows)[0]
    if is_compiling() and not torch.compiler.is_dynamo_compiling():
        private.expect(rows.shape[0] >= 2)  # under `torch.export`, where BatchNorm1d asks
    return rows


def numbered(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[0], device=rows.device)


class Distinct(NamedTuple):
    sites: Sites  # in order of first appearance
    first: Tensor  # [sites]: the row at which each first appears
    inverse: Tensor  # [rows]: each row's site


def distinct(coords: Tensor) -> Distinct:
    """The result may keep `coords`, so nobody else must."""
    sites = Sites(coords, ())
    rulebook = sites.onto(sites, (0,) * (coords.shape[1] - 1), look_up)
    if rulebook.structure.injective and not is_recorded():
        return Distinct(sites, numbered(coords), numbered(coords))
    firsts = rulebook.array[0].long()
    is_first = firsts == numbered(coords)
    first = true_rows(is_first)
    inverse = (is_first.long().cumsum(0) - 1).index_select(0, firsts)
    return Distinct(Sites(coords.index_select(0, first), ()), first, inverse)


def check_coordinates(name: str, coordinates: Tensor, dimension: int | None = None) -> int:
    """The number of spatial axes."""
    if not isinstance(coordinates, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(coordinates).__name__}")
    rank = rank_of(name, tuple(coordinates.shape))
    if dimension not in (None, rank):
        raise ValueError(f"{name} have {rank} spatial axes, but the coordinate manager has {dimension}")
    return rank


def whole(name: str, coordinates: Tensor) -> Tensor:
    """A copy in int32, rounded down."""
    values = coordinates.detach().floor() if coordinates.is_floating_point() else coordinates
    if values.dtype != torch.int32 and not is_compiling() and values.numel():
        least, most = torch.stack(values.aminmax()).tolist()
        if not -(2**31) <= least <= most < 2**31:
            raise ValueError(
                f"{name} must be finite and fit int32, but reach from {least} to {most}; use larger voxels"
            )
    return values.to(torch.int32, memory_format=torch.contiguous_format, copy=True)


def near_or_exact(rounded: Tensor, exact: Tensor) -> Tensor:
    """Positions in float64: as the original rounds them to float32, but only where that moves them very little.

    Near the origin, rounding decides the voxel of a point on a border, and checkpoints have seen those voxels. Far from
    it, rounding would merge whole voxels.
    """
    return torch.where(exact.abs() < 2**15, rounded.double(), exact)


def floored(name: str, points: Tensor, cell: Shape) -> Tensor:
    """The first corner of each point's cell, in int32. The batch is rounded to the nearest."""
    batch = points[:, :1].round() if points.is_floating_point() else points[:, :1]
    coords = whole(name, torch.cat([batch, points[:, 1:]], 1))
    if max(cell) == 1:
        return coords
    if not is_compiling() and len(coords):
        least = tuple(coords.amin(0).tolist())
        Bounds(least, least).floored(cell).check_dtype("int32")
    return coords - coords % coords.new_tensor((1, *cell))


def batch_only(coords: Tensor) -> Indices:
    """Every position moved to the origin."""
    return Indices(torch.cat([coords[:, :1], torch.zeros_like(coords[:, 1:])], 1))
