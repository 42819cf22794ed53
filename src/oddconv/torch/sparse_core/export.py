"""The sparse operators as `oddconv` ONNX nodes, for any number of points."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oddconv.base.window import Window
from oddconv.models import schema
from oddconv.ops.rulebook import MAKE_SITES
from oddconv.ops.sites import Geometry, Sites
from oddconv.torch.engine import private
from oddconv.torch.export import active as active
from oddconv.torch.export import alike, node, window_attributes


def count_of(x: Tensor) -> int:
    """The number of rows that `x` will have when the model runs, as a symbol that the exporter cannot look into."""
    count = node(schema.COUNT, [x], torch.int64, ()).item()
    private.expect(count >= 2)  # BatchNorm1d asks; the check stays out of the file
    return count  # type: ignore[return-value]


def any_rows(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one row count, with that count forgotten."""
    count = count_of(tensors[0])
    return [node(schema.ANY_ROWS, [x], x.dtype, (count, *x.shape[1:])) for x in tensors]


def _extent(batch: int, size: Sequence[int]) -> Tensor:
    return torch.stack([torch.scalar_tensor(value, dtype=torch.int64) for value in (batch, *size)])


def rulebook(geometry: Geometry, source: Sites, targets: Sites | None) -> tuple[Tensor, Tensor]:
    """The output sites and the table. The batch size is left to the data."""
    if geometry.kind == "onto":
        raise ValueError("an inverse layer whose indice_key names a transposed layer cannot be exported to ONNX")
    coords = source.array
    inputs = [source.array, _extent(-1, source.grid[1:])]
    if targets is not None:
        inputs += targets.array, _extent(-1, targets.grid[1:])
    window = Window.of(coords.shape[1] - 1, geometry.kernel_size, geometry.stride, geometry.padding, geometry.dilation)
    attrs = window_attributes(window)
    lenient = 1 if source.made_by_layer else schema.EVERY_ROW
    attrs.update(kind=geometry.kind, output_padding=list(geometry.output_padding), lenient=lenient)
    makes_sites = geometry.kind in MAKE_SITES
    rows = count_of(coords) if makes_sites else (targets or source).array.shape[0]
    table, sites, _ = torch.onnx.ops.symbolic_multi_out(
        schema.RULEBOOK.symbol,
        inputs,
        attrs,
        dtypes=[torch.int32, coords.dtype, torch.int64],
        shapes=[(math.prod(geometry.kernel_size), rows), (rows, coords.shape[1]), (coords.shape[1],)],
        version=schema.CHOICES_SINCE.get(("lenient", lenient), schema.FIRST_VERSION),
    )
    # New sites were declared with a symbol that nothing else uses. Only now can they be counted.
    return any_rows(sites)[0] if makes_sites else sites, table


def neighbours(coords: Tensor, targets: Tensor | None, offsets: Sequence[int]) -> Tensor:
    rank = coords.shape[1] - 1
    inputs = [coords] if targets is None else [coords, targets]
    shape = (len(offsets) // rank, inputs[-1].shape[0])
    return node(schema.NEIGHBOURS, inputs, torch.int32, shape, rank=rank, offsets=list(offsets))


def cells(coords: Tensor, cell: Sequence[int], offsets: Sequence[int]) -> Tensor:
    attrs = {"cell": list(cell), "offsets": list(offsets)} if offsets else {"cell": list(cell)}
    return any_rows(node(schema.CELLS, [coords], coords.dtype, (count_of(coords), coords.shape[1]), **attrs))[0]


def sparse_conv(features: Tensor, weight: Tensor, table: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    _, filters, shift = alike(features, weight, bias)
    groups = int(features.shape[1] // weight.shape[1])
    shape = (rows, weight.shape[2])
    return node(schema.SPARSE_CONV, [features, filters, table, shift], features.dtype, shape, group=groups)


def sparse_pool(features: Tensor, table: Tensor, mode: str, rows: int) -> Tensor:
    return node(schema.SPARSE_POOL, [features, table], features.dtype, (rows, features.shape[1]), mode=mode)


def coalesce(coords: Tensor, features: Tensor) -> list[Tensor]:
    rows = count_of(coords)
    dtypes = [coords.dtype, features.dtype]
    shapes = [(rows, coords.shape[1]), (rows, features.shape[1])]
    outputs = torch.onnx.ops.symbolic_multi_out(
        schema.COALESCE.symbol, [coords, features], dtypes=dtypes, shapes=shapes, version=schema.FIRST_VERSION
    )
    return any_rows(*outputs)


def to_dense(coords: Tensor, features: Tensor, batch: int, size: Sequence[int], channels_first: bool) -> Tensor:
    shape = (batch, features.shape[1], *size) if channels_first else (batch, *size, features.shape[1])
    inputs = [coords, features, _extent(batch, size)]
    return node(schema.TO_DENSE, inputs, features.dtype, shape, channels_last=int(not channels_first))
