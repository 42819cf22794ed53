"""Ops on COO tensors of shape [N, *grid, C]. The signature table says which layouts each one takes."""

import dataclasses
import functools
import math

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.by_name.limits import check_submanifold, shared_key
from oddconv.models import schema
from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters.normalization import normalize_batch
from oddconv.models.importers.paddle.table import Result, converts
from oddconv.models.importers.paddle.values import Sparse, TypedBuilder, constant, dims_of, dtype_of, typed
from oddconv.models.nodes.shared import geometry
from oddconv.ops.signatures import signature


def _kernel(op: OpCall, name: str, *slots: str) -> str:
    """The kernel that the table gives for the layouts of these inputs."""
    return signature(name, **{slot: "coo" if isinstance(op.item(slot), Sparse) else "dense" for slot in slots}).kernel


def _operand(op: OpCall, name: str) -> Sparse:
    """The sparse input `x`, checked against the layouts that the op `name` takes."""
    _kernel(op, name, "x")
    return op.sparse("x")


def _on_new_sites(like: Sparse, coords: ir.Value, features: ir.Value, canonical: bool) -> Sparse:
    sites = typed(coords, like.index_dtype)
    values = typed(features, dtype_of(like.features))
    return dataclasses.replace(like, coords=sites, features=values, canonical=canonical)


def _coalesced(b: TypedBuilder, x: Sparse) -> Sparse:
    """`x` with its rows sorted and its duplicate sites summed."""
    if x.canonical:
        return x
    coords, features = b.ours(schema.COALESCE, x.coords, x.features)
    return _on_new_sites(x, coords, features, canonical=True)


@converts("sparse_sparse_coo_tensor/sparse_coo_tensor_sp", "values indices", "out")
def coo_tensor(op: OpCall) -> Sparse:
    """`sparse_coo_tensor`: from values [n, C] and indices [1 + rank, n], on a grid whose shape is fixed."""
    values = op.tensor("values")
    indices = op.tensor("indices")
    shape = op.integers("shape", "dense_shape")
    dims_of(values, 2)
    if dims_of(indices, 2)[0] not in (-1, len(shape) - 1) or len(shape) < 3 or min(shape[1:-1]) < 1:
        raise ValueError(f"shape={shape} should be (N, *grid, C), with a row of indices for each axis but the last")
    if dtype_of(indices) not in (DataType.INT32, DataType.INT64):
        raise ValueError(f"indices should be int32 or int64, not {dtype_of(indices)}")
    return Sparse(op.b.transpose(indices, [1, 0]), values, op.b.const(shape[:-1]), dtype_of(indices))


@converts("sparse_values/values_coo_sp", "x", "out")
def values(op: OpCall) -> ir.Value:
    return op.b.Identity(_operand(op, "sparse_values").features)


@converts("sparse_indices/indices_sp", "x", "out")
def indices(op: OpCall) -> ir.Value:
    return op.b.Transpose(_operand(op, "sparse_indices").coords, perm=[1, 0])


@converts("sparse_to_dense/coo_to_dense_sp", "x", "out")
def to_dense(op: OpCall) -> ir.Value:
    x = _operand(op, "sparse_to_dense")
    (y,) = op.b.ours(schema.TO_DENSE, x.coords, x.features, x.extent, channels_last=1)
    return typed(y, dtype_of(x.features))


@converts("/coalesce_sp", "x", "out")
def coalesce(op: OpCall) -> Sparse:
    return dataclasses.replace(_coalesced(op.b, op.sparse("x")), keys={})


@converts("sparse_relu/relu_coo_sp", "x", "out")
def relu(op: OpCall) -> Sparse:
    x = _operand(op, "sparse_relu")
    return dataclasses.replace(x, features=op.b.Relu(x.features))


@converts("/leaky_relu_coo_sp", "x", "out")
def leaky_relu(op: OpCall) -> Sparse:
    x = op.sparse("x")
    return dataclasses.replace(x, features=op.b.LeakyRelu(x.features, alpha=float(op.number("alpha"))))


@converts("sparse_add/add_coo_coo_sp /add_coo_dense_sp", "x y", "out")
def add(op: OpCall) -> Sparse:
    """`sparse.add`, of two COO tensors or of one and a dense bias [C]."""
    b = op.b
    kernel = _kernel(op, "sparse_add", "x", "y")
    x = op.sparse("x")
    if kernel == "add_coo_dense":
        dims_of(bias := op.tensor("y"), 1)
        return dataclasses.replace(x, features=b.Add(x.features, bias))
    x = dataclasses.replace(x, keys={})
    y = op.sparse("y")
    grids = [_extent(x), _extent(y)]
    if not np.array_equal(grids[0], grids[1]):
        raise ValueError(f"its operands lie on different grids, {grids[0]} and {grids[1]}")
    if x.coords is y.coords:
        return dataclasses.replace(x, features=b.Add(x.features, y.features))
    coords, features = b.ours(schema.SPARSE_ADD, x.coords, x.features, y.coords, y.features)
    return _on_new_sites(x, coords, features, canonical=x.canonical or y.canonical)


@converts(
    "sparse_batch_norm/batch_norm_sp_ sparse_sync_batch_norm/sync_batch_norm_sp_",
    "x mean variance scale bias",
    "out|y mean_out variance_out saved_mean saved_variance",
)
def batch_norm(op: OpCall) -> Result:
    x = _operand(op, "sparse_batch_norm")
    op.choice(("NHWC", "NDHWC"), "data_layout", "data_format")
    y, *statistics = normalize_batch(op, x.features, 2, ("scale", "bias", "mean", "variance"))
    return dataclasses.replace(x, features=y), *statistics


def _extent(x: Sparse) -> list[int]:
    extent = constant(x.extent)
    assert extent is not None
    return list(extent.tolist())


def _step(op: OpCall, x: Sparse, kernel: list[int], subm: bool) -> tuple[ir.Value, Sparse]:
    """A layer's table, and `x` moved to the output's sites. Its features are still the input's."""
    rank = len(_extent(x)) - 1
    per_axis = functools.partial(op.integers, lengths=[rank])
    window = {"kernel_shape": tuple(kernel), "dilations": per_axis("dilations", least=1)}
    if subm:
        op.ignore("strides", "paddings")
        check_submanifold(kernel, per_axis("dilations"))
        return op.b.ours(schema.RULEBOOK, x.coords, x.extent, kind="submanifold", **window)[0], x
    pads = op.integers("paddings", lengths=[rank, 2 * rank], least=0)[:rank]  # Paddle takes more, but reads no further
    strided = schema.RulebookAttributes(
        kind="strided",
        kernel_shape=tuple(kernel),
        strides=tuple(per_axis("strides", least=1)),
        pads=tuple(pads * 2),
        dilations=tuple(window["dilations"]),
    )
    table, coords, _ = op.b.ours(
        schema.RULEBOOK, x.coords, x.extent, **window, kind=strided.kind, strides=strided.strides, pads=strided.pads
    )
    extent = op.b.const(geometry.out_extent(strided, np.array(_extent(x))))
    keys = dict.fromkeys(x.keys)
    return table, dataclasses.replace(x, coords=typed(coords, x.index_dtype), extent=extent, keys=keys)


def _keyed(op: OpCall, out: Sparse, kernel: list[int], subm: bool) -> Sparse:
    """Record a layer's `key` on its result, and refuse a submanifold layer that reuses a key for other pairs.

    The key only serves that check: layers of equal geometry on equal sites share a rulebook without one.
    """
    if not (key := str(op.attribute("key", default=""))):
        return out
    if subm and out.keys.get(key, kernel) != kernel:
        raise shared_key(key, kernel)
    return dataclasses.replace(out, keys={**out.keys, key: kernel if subm else None})


@converts("sparse_conv3d/conv3d_sp", "x kernel", "out")
def convolution(op: OpCall) -> Sparse:
    """Sparse `conv3d`. As in Paddle's CPU kernel, duplicate sites are summed and rows sorted, even if submanifold."""
    b = op.b
    weight = op.tensor("kernel")
    x = _coalesced(b, _operand(op, "sparse_conv3d"))
    if (groups := op.integer("groups")) != 1:
        raise ValueError(f"groups={groups} is not supported, since Paddle's kernel ignores it and mixes up the rows")
    *kernel, inputs, outputs = dims_of(weight, len(_extent(x)) + 1)
    table, out = _step(op, x, kernel, op.flag("subm"))
    filters = b.Reshape(weight, [-1, inputs, outputs])
    (y,) = b.ours(schema.SPARSE_CONV, x.features, filters, table)
    return dataclasses.replace(_keyed(op, out, kernel, op.flag("subm")), features=typed(y, dtype_of(x.features)))


def _largest_by_site(b: TypedBuilder, x: Sparse) -> Sparse:
    """Sorted rows, with the maximum over each site's duplicates."""
    if x.canonical:
        return x
    merged = _coalesced(b, x)
    grid = _extent(x)[1:]
    spacing = [math.prod(grid[axis:]) for axis in range(len(grid) + 1)]
    rows = b.node("Unique", [b.MatMul(b.cast(x.coords, DataType.INT64), spacing)], outputs=3)[2]
    start = b.Expand(b.like(-math.inf, x.features), b.Shape(merged.features))
    return dataclasses.replace(merged, features=b.ScatterND(start, b.Unsqueeze(rows, [1]), x.features, reduction="max"))


@converts("/maxpool_sp", "x", "out")
def max_pool(op: OpCall) -> Sparse:
    x = _largest_by_site(op.b, op.sparse("x"))
    table, out = _step(op, x, op.integers("kernel_sizes", lengths=[len(_extent(x)) - 1], least=1), subm=False)
    (y,) = op.b.ours(schema.SPARSE_POOL, x.features, table, mode="max")
    return dataclasses.replace(out, features=typed(y, dtype_of(x.features)))
