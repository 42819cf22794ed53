"""Sparse convolution as an implicit product: rows are gathered straight into the tensor cores, with no atomics.

Forward, a program owns a tile of a `tables.Schedule` and a block of output channels. The features' gradient is
the same kernel on the reverse table with the weights transposed. For the weight's gradient a program owns a block
of one tap's weights and a share of that tap's `tables.Pairs`; the shares are added afterwards.

Weights are read as [taps, groups, inputs, outputs] through their strides, so that no call has to repack them.
`W` is that shape.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu import sites
from oddconv.kernels.gpu.common import groups
from oddconv.kernels.gpu.launching import (
    Configured,
    Size,
    Tile,
    blocks,
    device_function,
    kernel,
    relu,
    split,
    tile,
)
from oddconv.kernels.gpu.precision import input_precision, sparse_allows_tf32
from oddconv.kernels.gpu.rulebook import tables
from oddconv.kernels.gpu.tensors import Norm, contiguous, stored_dtype
from oddconv.ops.sparse_conv import SparseConvProblem

_PROGRAMS = 2048  # several for each multiprocessor, since a centre tap has many more pairs than the others
_CAST_IN_KERNEL = 64 * 64  # up to this many weights in a tap, casting them in every tile costs less than a launch


@device_function
def _gather(matrix: Tile, row: Tile, group: Tile, channel: Tile, GROUPS: tl.constexpr, WIDTH: tl.constexpr) -> Tile:
    """[rows, channels] of one group of a dense matrix; zeros for the row -1."""
    at = (row.to(tl.int64) * GROUPS + group)[:, None] * WIDTH + channel[None, :]
    return tl.load(matrix + at, (row >= 0)[:, None] & (channel < WIDTH)[None, :], 0.0)


@device_function
def _multiply(
    sums: Tile, features: Tile, source: Tile, weight: Tile, tap: Tile, group: Tile, channel: Tile, output: Tile,
    W: tl.constexpr, STRIDES: tl.constexpr, PRECISION: tl.constexpr,
) -> Tile:  # fmt: skip
    rows = _gather(features, source, group, channel, W.groups, W.inputs)
    weight += tap.to(tl.int64) * STRIDES[0] + group.to(tl.int64) * STRIDES[1]
    at = channel.to(tl.int64)[:, None] * STRIDES[2] + output.to(tl.int64)[None, :] * STRIDES[3]
    filters = tl.load(weight + at, (channel < W.inputs)[:, None] & (output < W.outputs)[None, :], 0.0)
    return tl.dot(rows, filters.to(rows.dtype), sums, input_precision=PRECISION)


@device_function
def _per_channel(values: Tile, channel: Tile, exists: Tile) -> Tile:
    return tl.load(values + channel, exists, 1.0).to(tl.float32)[None, :]


@kernel("bias", "mean", "variance", "scale", "shift")
def _convolve(
    features: Tile, weight: Tile, out: Tile, order: Tile, counts: Tile, taps: Tile, sources: Tile, successors: Tile,
    bias: Tile, residual: Tile, mean: Tile, variance: Tile, scale: Tile, shift: Tile, eps: Tile,
    rows: Size, out_rows: Size,
    W: tl.constexpr, STRIDES: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr, FLIP: tl.constexpr, RELU: tl.constexpr,
) -> None:  # fmt: skip
    TAPS: tl.constexpr = W.taps
    OUTPUTS: tl.constexpr = W.outputs
    STEPS: tl.constexpr = (W.inputs + DEPTH - 1) // DEPTH
    block, rest = split(tl.program_id(0), (OUTPUTS + BLOCK - 1) // BLOCK)
    group, index = split(rest, W.groups)
    row, lane, output = tl.arange(0, TILE), tl.arange(0, DEPTH), block * BLOCK + tl.arange(0, BLOCK)
    count = tl.load(counts + index)
    taps += index.to(tl.int64) * TAPS
    sources += index.to(tl.int64) * (TAPS * TILE)

    sums = tl.zeros((TILE, BLOCK), tl.float32)
    for step in range(count * STEPS):  # one flat loop, which the compiler can pipeline
        slot, channel = step // STEPS, step % STEPS * DEPTH + lane
        tap, source = tl.load(taps + slot), tl.load(sources + slot * TILE + row)
        tap = TAPS - 1 - tap if FLIP else tap
        sums = _multiply(sums, features, source, weight, tap, group, channel, output, W, STRIDES, PRECISION)
    if successors is not None:
        for slot in range(count):
            tap = tl.load(taps + slot)
            chain = successors + tap.to(tl.int64) * rows
            source = tl.load(sources + slot * TILE + row)
            source = tl.load(chain + source, source >= 0, -1)
            while tl.max(source, 0) >= 0:
                for step in tl.range(STEPS, num_stages=1):
                    channel = step * DEPTH + lane
                    sums = _multiply(sums, features, source, weight, tap, group, channel, output, W, STRIDES, PRECISION)
                source = tl.load(chain + source, source >= 0, -1)

    column, exists = group * OUTPUTS + output, output < OUTPUTS
    if bias is not None:
        sums += _per_channel(bias, column, exists)
    if mean is not None:
        sums = (sums - _per_channel(mean, column, exists)) / tl.sqrt_rn(_per_channel(variance, column, exists) + eps)
    if scale is not None:
        sums *= _per_channel(scale, column, exists)
    if shift is not None:
        sums += _per_channel(shift, column, exists)
    live = index * TILE + row < out_rows
    at = tl.load(order + index * TILE + row, live, 0)[:, None] * (W.groups * OUTPUTS) + column[None, :]
    if residual is not None:
        sums += tl.load(residual + at, live[:, None] & exists[None, :], 0.0).to(tl.float32)
    tl.store(out + at, relu(sums) if RELU else sums, live[:, None] & exists[None, :])


@kernel()
def _weight_grad(
    features: Tile, grad: Tile, counts: Tile, pairs: Tile, partials: Tile, parts: Size, chunks: Size,
    W: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
    INPUT_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    INPUTS: tl.constexpr = W.inputs
    OUTPUTS: tl.constexpr = W.outputs
    output_block, rest = split(tl.program_id(0), (OUTPUTS + OUTPUT_BLOCK - 1) // OUTPUT_BLOCK)
    input_block, matrix = split(rest, (INPUTS + INPUT_BLOCK - 1) // INPUT_BLOCK)
    group, rest = split(matrix, W.groups)
    tap, part = split(rest, W.taps)
    channel = input_block * INPUT_BLOCK + tl.arange(0, INPUT_BLOCK)
    output = output_block * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)

    sums = tl.zeros((INPUT_BLOCK, OUTPUT_BLOCK), tl.float32)
    for chunk in range(part, chunks, parts):
        listed = tl.cast(chunk, tl.int64) * W.taps + tap
        count, sources = tl.load(counts + listed), pairs + listed * (2 * CHUNK)
        for first in range(0, count, DEPTH):
            pair = first + tl.arange(0, DEPTH)
            rows = _gather(features, tl.load(sources + pair, pair < count, -1), group, channel, W.groups, INPUTS)
            grads = _gather(grad, tl.load(sources + CHUNK + pair, pair < count, -1), group, output, W.groups, OUTPUTS)
            sums = tl.dot(tl.trans(rows), grads, sums, input_precision=PRECISION)

    at = (matrix.to(tl.int64) * INPUTS + channel[:, None]) * OUTPUTS + output[None, :]
    tl.store(partials + at, sums, (channel < INPUTS)[:, None] & (output < OUTPUTS)[None, :])


class ProductPlan(NamedTuple):
    shape: groups.Bundles
    programs: int  # for each tile
    convolve: Configured


def _plan_product(shape: groups.Bundles, dtype: torch.dtype, rectify: bool) -> ProductPlan:
    depth, block = tile(shape.inputs, 16, 128 // dtype.itemsize), tile(shape.outputs, 16, 128)
    convolve = _convolve.configure(stages=3, W=shape, TILE=tables.TILE, DEPTH=depth, BLOCK=block, RELU=rectify)
    return ProductPlan(shape, shape.groups * blocks(shape.outputs, block), convolve)


def plan_forward(p: SparseConvProblem) -> ProductPlan:
    return _plan_product(groups.bundles_of(p.taps, p.groups, p.channels, p.out_channels), stored_dtype(p), p.relu)


class BackwardPlan(NamedTuple):
    features_grad: ProductPlan
    shape: groups.Bundles
    programs: int  # for each part of the weight's gradient
    weight_grad: Configured


def plan_backward(p: SparseConvProblem) -> BackwardPlan:
    shape, dtype = groups.bundles_of(p.taps, p.groups, p.channels, p.out_channels), stored_dtype(p)
    input_block, output_block = tile(shape.inputs, 16, 64), tile(shape.outputs, 16, 128)
    return BackwardPlan(
        features_grad=_plan_product(shape._replace(inputs=shape.outputs, outputs=shape.inputs), dtype, rectify=False),
        shape=shape,
        programs=shape.taps * shape.groups * blocks(shape.inputs, input_block) * blocks(shape.outputs, output_block),
        weight_grad=_weight_grad.configure(
            stages=3,
            W=shape,
            CHUNK=tables.CHUNK,
            DEPTH=128 // dtype.itemsize,
            INPUT_BLOCK=input_block,
            OUTPUT_BLOCK=output_block,
        ),
    )


def _filters(p: SparseConvProblem, weight: Tensor) -> Tensor:
    """The weight as [taps, bundles, inputs, outputs], in the product's dtype or else small and float32."""
    filters = groups.bundled(weight.unflatten(2, (p.groups, -1)).transpose(1, 2))
    as_it_is = weight.dtype == torch.float32 and filters.shape[2] * filters.shape[3] <= _CAST_IN_KERNEL
    return filters if as_it_is else filters.to(stored_dtype(p))


def _apply(
    plan: ProductPlan,
    features: Tensor,
    filters: Tensor,
    table: Tensor,
    *,
    successors: Tensor | None = None,
    flip: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: Norm | None = None,
) -> Tensor:
    rows, out_rows = features.shape[0], table.shape[1]
    mean, variance, scale, shift, eps = norm or (None, None, None, None, 0.0)
    out = features.new_empty(out_rows, plan.shape.groups * plan.shape.outputs)
    plan.convolve.enqueue(
        blocks(out_rows, tables.TILE) * plan.programs,
        tables.schedule(table, rows),
        features=features,
        weight=filters,
        out=out,
        successors=successors,
        bias=contiguous(bias),
        residual=contiguous(residual),
        mean=contiguous(mean),
        variance=contiguous(variance),
        scale=contiguous(scale),
        shift=contiguous(shift),
        eps=float(eps),
        rows=rows,
        out_rows=out_rows,
        STRIDES=filters.stride(),
        PRECISION=input_precision(features.dtype, sparse_allows_tf32()),
        FLIP=flip,
    )
    return out


def forward(
    p: SparseConvProblem,
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: Norm | None = None,
) -> Tensor:
    plan = plan_forward(p)
    features = features.to(stored_dtype(p)).contiguous()
    return _apply(plan, features, _filters(p, weight), table, bias=bias, residual=residual, norm=norm)


def backward(
    p: SparseConvProblem, grad: Tensor, features: Tensor, weight: Tensor, table: Tensor, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    plan = plan_backward(p)
    grad, filters, grads = grad.to(stored_dtype(p)).contiguous(), _filters(p, weight), {}
    if "features" in wrt and sites.structure(table).symmetric and p.rows == p.out_rows:
        grads["features"] = _apply(plan.features_grad, grad, filters.mT, table, flip=True)
    elif "features" in wrt:
        firsts, successors = tables.reverse(table, p.rows)
        grads["features"] = _apply(plan.features_grad, grad, filters.mT, firsts, successors=successors)
    if "weight" in wrt:
        partials = _weight_partials(plan, features.to(grad.dtype).contiguous(), grad, table)
        grads["weight"] = groups.unbundled(partials, p.groups).transpose(1, 2).flatten(2)
    if "bias" in wrt:
        grads["bias"] = grad.sum(0, dtype=torch.float32)
    return grads


def _weight_partials(plan: BackwardPlan, features: Tensor, grad: Tensor, table: Tensor) -> Tensor:
    pairs = tables.pairs(table, features.shape[0])
    chunks = pairs.counts.shape[0]
    parts = min(blocks(_PROGRAMS, plan.programs), chunks)
    partials = grad.new_empty((parts, *plan.shape), dtype=torch.float32)
    plan.weight_grad.enqueue(
        parts * plan.programs,
        pairs,
        features=features,
        grad=grad,
        partials=partials,
        parts=parts,
        chunks=chunks,
        PRECISION=input_precision(grad.dtype, sparse_allows_tf32()),
    )
    return partials
