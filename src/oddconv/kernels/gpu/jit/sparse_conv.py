"""Sparse convolution as an implicit product: rows are gathered straight into the tensor cores, with no atomics.

Forward, a program owns a tile of a `tables.Schedule` and a block of output channels. The features' gradient is
the same kernel on the reverse table with the weights transposed. For the weight's gradient a program owns a block
of one tap's weights and a share of that tap's `tables.Pairs`; the shares are added afterwards.

Weights are read as [taps, groups, inputs, outputs] through their strides, so that no call has to repack them.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from oddconv.kernels.gpu import sites
from oddconv.kernels.gpu.jit import groups, tables
from oddconv.kernels.gpu.jit.launch import (
    Size,
    Tile,
    blocks,
    device_function,
    kernel,
    launch,
    precision,
    relu,
    split,
    tile,
)
from oddconv.kernels.gpu.tensors import Norm, stored_dtype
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
    SHAPE: tl.constexpr, STRIDES: tl.constexpr, PRECISION: tl.constexpr,
) -> Tile:  # fmt: skip
    rows = _gather(features, source, group, channel, SHAPE[1], SHAPE[2])
    weight += tap.to(tl.int64) * STRIDES[0] + group.to(tl.int64) * STRIDES[1]
    at = channel.to(tl.int64)[:, None] * STRIDES[2] + output.to(tl.int64)[None, :] * STRIDES[3]
    filters = tl.load(weight + at, (channel < SHAPE[2])[:, None] & (output < SHAPE[3])[None, :], 0.0)
    return tl.dot(rows, filters.to(rows.dtype), sums, input_precision=PRECISION)


@device_function
def _per_channel(values: Tile, channel: Tile, exists: Tile) -> Tile:
    return tl.load(values + channel, exists, 1.0).to(tl.float32)[None, :]


@kernel("bias", "mean", "variance", "scale", "shift")
def _convolve(
    features: Tile, weight: Tile, out: Tile, order: Tile, counts: Tile, taps: Tile, sources: Tile, successors: Tile,
    bias: Tile, residual: Tile, mean: Tile, variance: Tile, scale: Tile, shift: Tile, eps: Tile,
    rows: Size, out_rows: Size,
    SHAPE: tl.constexpr, STRIDES: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr, FLIP: tl.constexpr, RELU: tl.constexpr,
) -> None:  # fmt: skip
    TAPS: tl.constexpr = SHAPE[0]
    OUTPUTS: tl.constexpr = SHAPE[3]
    STEPS: tl.constexpr = (SHAPE[2] + DEPTH - 1) // DEPTH
    block, rest = split(tl.program_id(0), (OUTPUTS + BLOCK - 1) // BLOCK)
    group, index = split(rest, SHAPE[1])
    row, lane, output = tl.arange(0, TILE), tl.arange(0, DEPTH), block * BLOCK + tl.arange(0, BLOCK)
    count = tl.load(counts + index)
    taps += index.to(tl.int64) * TAPS
    sources += index.to(tl.int64) * (TAPS * TILE)

    sums = tl.zeros((TILE, BLOCK), tl.float32)
    for step in range(count * STEPS):  # one flat loop, which the compiler can pipeline
        slot, channel = step // STEPS, step % STEPS * DEPTH + lane
        tap, source = tl.load(taps + slot), tl.load(sources + slot * TILE + row)
        tap = TAPS - 1 - tap if FLIP else tap
        sums = _multiply(sums, features, source, weight, tap, group, channel, output, SHAPE, STRIDES, PRECISION)
    if successors is not None:
        for slot in range(count):
            tap = tl.load(taps + slot)
            chain = successors + tap.to(tl.int64) * rows
            source = tl.load(sources + slot * TILE + row)
            source = tl.load(chain + source, source >= 0, -1)
            while tl.max(source, 0) >= 0:
                for step in tl.range(STEPS, num_stages=1):
                    channel = step * DEPTH + lane
                    sums = _multiply(
                        sums, features, source, weight, tap, group, channel, output, SHAPE, STRIDES, PRECISION
                    )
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
    at = tl.load(order + index * TILE + row, live, 0)[:, None] * (SHAPE[1] * OUTPUTS) + column[None, :]
    if residual is not None:
        sums += tl.load(residual + at, live[:, None] & exists[None, :], 0.0).to(tl.float32)
    tl.store(out + at, relu(sums) if RELU else sums, live[:, None] & exists[None, :])


@kernel()
def _weight_grad(
    features: Tile, grad: Tile, counts: Tile, pairs: Tile, partials: Tile, parts: Size, chunks: Size,
    SHAPE: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
    INPUT_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    INPUTS: tl.constexpr = SHAPE[2]
    OUTPUTS: tl.constexpr = SHAPE[3]
    output_block, rest = split(tl.program_id(0), (OUTPUTS + OUTPUT_BLOCK - 1) // OUTPUT_BLOCK)
    input_block, matrix = split(rest, (INPUTS + INPUT_BLOCK - 1) // INPUT_BLOCK)
    group, rest = split(matrix, SHAPE[1])
    tap, part = split(rest, SHAPE[0])
    channel = input_block * INPUT_BLOCK + tl.arange(0, INPUT_BLOCK)
    output = output_block * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)

    sums = tl.zeros((INPUT_BLOCK, OUTPUT_BLOCK), tl.float32)
    for chunk in range(part, chunks, parts):
        listed = tl.cast(chunk, tl.int64) * SHAPE[0] + tap
        count, sources = tl.load(counts + listed), pairs + listed * (2 * CHUNK)
        for first in range(0, count, DEPTH):
            pair = first + tl.arange(0, DEPTH)
            rows = _gather(features, tl.load(sources + pair, pair < count, -1), group, channel, SHAPE[1], INPUTS)
            grads = _gather(grad, tl.load(sources + CHUNK + pair, pair < count, -1), group, output, SHAPE[1], OUTPUTS)
            sums = tl.dot(tl.trans(rows), grads, sums, input_precision=PRECISION)

    at = (matrix.to(tl.int64) * INPUTS + channel[:, None]) * OUTPUTS + output[None, :]
    tl.store(partials + at, sums, (channel < INPUTS)[:, None] & (output < OUTPUTS)[None, :])


def _filters(p: SparseConvProblem, weight: Tensor) -> Tensor:
    """The weight as [taps, bundles, inputs, outputs], in the product's dtype or else small and float32."""
    filters = groups.bundled(weight.unflatten(2, (p.groups, -1)).transpose(1, 2))
    as_it_is = weight.dtype == torch.float32 and filters.shape[2] * filters.shape[3] <= _CAST_IN_KERNEL
    return filters if as_it_is else filters.to(stored_dtype(p))


def _dense(operand: Any) -> Any:
    return operand.contiguous() if isinstance(operand, Tensor) else operand


def _apply(
    features: Tensor,
    filters: Tensor,
    table: Tensor,
    *,
    successors: Tensor | None = None,
    flip: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: Norm | None = None,
    rectify: bool = False,
) -> Tensor:
    (_, bundles, inputs, outputs), rows, out_rows = filters.shape, features.shape[0], table.shape[1]
    depth, block = tile(inputs, 16, 128 // features.element_size()), tile(outputs, 16, 128)
    out = features.new_empty(out_rows, bundles * outputs)
    launch(
        _convolve,
        blocks(out_rows, tables.TILE) * bundles * blocks(outputs, block),
        *(features, filters, out, *tables.schedule(table, rows), successors),
        *map(_dense, (bias, residual, *(norm[:4] if norm else (None,) * 4))),
        *(float(norm[4]) if norm else 0.0, rows, out_rows),
        *(tuple(filters.shape), filters.stride(), tables.TILE, depth, block, precision(features.dtype), flip, rectify),
        stages=3,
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
    features = features.to(stored_dtype(p)).contiguous()
    return _apply(features, _filters(p, weight), table, bias=bias, residual=residual, norm=norm, rectify=p.relu)


def backward(
    p: SparseConvProblem, grad: Tensor, features: Tensor, weight: Tensor, table: Tensor, *, wrt: frozenset[str]
) -> dict[str, Tensor]:
    grad, filters, grads = grad.to(stored_dtype(p)).contiguous(), _filters(p, weight), {}
    if "features" in wrt and sites.structure(table).symmetric and p.rows == p.out_rows:
        grads["features"] = _apply(grad, filters.mT, table, flip=True)
    elif "features" in wrt:
        firsts, successors = tables.reverse(table, p.rows)
        grads["features"] = _apply(grad, filters.mT, firsts, successors=successors)
    if "weight" in wrt:
        partials = _weight_partials(features.to(grad.dtype).contiguous(), grad, table, filters.shape)
        grads["weight"] = groups.unbundled(partials, p.groups).transpose(1, 2).flatten(2)
    if "bias" in wrt:
        grads["bias"] = grad.sum(0, dtype=torch.float32)
    return grads


def _weight_partials(features: Tensor, grad: Tensor, table: Tensor, shape: torch.Size) -> Tensor:
    (taps, bundles, inputs, outputs), pairs = shape, tables.pairs(table, features.shape[0])
    input_block, output_block = tile(inputs, 16, 64), tile(outputs, 16, 128)
    programs = taps * bundles * blocks(inputs, input_block) * blocks(outputs, output_block)
    chunks = pairs.counts.shape[0]
    parts = min(blocks(_PROGRAMS, programs), chunks)
    partials = grad.new_empty((parts, *shape), dtype=torch.float32)
    launch(
        _weight_grad,
        parts * programs,
        *(features, grad, *pairs, partials, parts, chunks),
        *(tuple(shape), tables.CHUNK, 128 // grad.element_size(), input_block, output_block, precision(grad.dtype)),
        stages=3,
    )
    return partials
