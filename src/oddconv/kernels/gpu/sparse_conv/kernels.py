"""Sparse convolution as an implicit GEMM: rows are gathered straight into the tensor cores, with no atomics.

features [rows, C], weight [taps, C / groups, M] and table [taps, out_rows] of input rows or -1 -> out [out_rows, M].

Forward, a program owns a tile of a `schedule` and a block of output channels. The features' gradient is
the same kernel on the reverse table with the weights transposed. For the weight's gradient a program owns a block
of one tap's weights and a share of that tap's `tables.Pairs`; the shares are added afterwards.

Weights are read as [taps, groups, inputs, outputs] through their strides, so that no call has to repack them.
`W` is that shape. A channelwise layer has kernels of its own.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton.language as tl
from torch import Tensor

from oddconv.base.checks import Shape
from oddconv.dispatch import registry
from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.gpu.common import groups
from oddconv.kernels.gpu.common.epilogue import PER_CHANNEL, normalised, relu
from oddconv.kernels.gpu.common.products import add_product
from oddconv.kernels.gpu.device import Target
from oddconv.kernels.gpu.launching import (
    Size,
    Tile,
    blocks,
    device_function,
    kernel,
    split,
    tile,
)
from oddconv.kernels.gpu.positional import Positional
from oddconv.kernels.gpu.precision import input_precision, sparse_allows_tf32
from oddconv.kernels.gpu.rulebook import schedule, tables
from oddconv.kernels.gpu.rulebook.schedule import fields
from oddconv.kernels.gpu.sparse_conv import channelwise
from oddconv.kernels.gpu.tensors import dense_strides, stored_dtype
from oddconv.ops.sparse_conv import SparseConvProblem
from oddconv.ops.table import Rulebook

_PROGRAMS = 2048  # several for each multiprocessor, since a centre tap has many more pairs than the others
_OPTIONAL = ("successors", "bias", "residual", "mean", "variance", "scale", "shift")  # in `_convolve`'s order
_STEADY = ("out", "records", "successors", *PER_CHANNEL)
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
    """Add to `sums` the gathered rows `source` times one block of a tap's weight."""
    rows = _gather(features, source, group, channel, W.groups, W.inputs)
    weight += tap.to(tl.int64) * STRIDES[0] + group.to(tl.int64) * STRIDES[1]
    at = channel.to(tl.int64)[:, None] * STRIDES[2] + output.to(tl.int64)[None, :] * STRIDES[3]
    filters = tl.load(weight + at, (channel < W.inputs)[:, None] & (output < W.outputs)[None, :], 0.0)
    return add_product(sums, rows, filters.to(rows.dtype), PRECISION)


@kernel(*PER_CHANNEL)
def _convolve(
    features: Tile, weight: Tile, out: Tile, records: Tile, successors: Tile,
    bias: Tile, residual: Tile, mean: Tile, variance: Tile, scale: Tile, shift: Tile, eps: Tile,
    rows: Size, out_rows: Size,
    W: tl.constexpr, STRIDES: tl.constexpr, TILE: tl.constexpr, RECORD: tl.constexpr, DEPTH: tl.constexpr,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr, FLIP: tl.constexpr, RELU: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one scheduled tile of output rows for one block of channels, and apply the epilogue.

    `FLIP` reads the weight's taps in reverse, and `successors` chains further source rows. Both serve the backward
    pass: see `tables.way_back`.
    """
    TAPS: tl.constexpr = W.taps
    OUTPUTS: tl.constexpr = W.outputs
    STEPS: tl.constexpr = (W.inputs + DEPTH - 1) // DEPTH
    block, rest = split(tl.program_id(0), (OUTPUTS + BLOCK - 1) // BLOCK)
    group, index = split(rest, W.groups)
    row = tl.arange(0, TILE)
    lane = tl.arange(0, DEPTH)
    output = block * BLOCK + tl.arange(0, BLOCK)
    order, sources, taps, listed = fields(records, index, TAPS, TILE, RECORD)
    count = tl.load(listed)

    sums = tl.zeros((TILE, BLOCK), tl.float32)
    for step in range(count * STEPS):  # one flat loop, which the compiler can pipeline
        slot = step // STEPS
        channel = step % STEPS * DEPTH + lane
        tap = tl.load(taps + slot)
        source = tl.load(sources + slot * TILE + row)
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

    column = group * OUTPUTS + output
    exists = output < OUTPUTS
    sums = normalised(sums, (column, exists), bias, mean, variance, scale, shift, eps)
    live = index * TILE + row < out_rows
    at = tl.load(order + row, live, 0).to(tl.int64)[:, None] * (W.groups * OUTPUTS) + column[None, :]
    if residual is not None:
        sums += tl.load(residual + at, live[:, None] & exists[None, :], 0.0).to(tl.float32)
    tl.store(out + at, relu(sums) if RELU else sums, live[:, None] & exists[None, :])


@kernel()
def _weight_grad(
    features: Tile, grad: Tile, counts: Tile, pairs: Tile, partials: Tile, parts: Size, chunks: Size,
    W: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr,
    INPUT_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One block of one tap's weight gradient, `features.T @ grad`, over every `parts`-th chunk of its pairs."""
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
        count = tl.load(counts + listed)
        sources = pairs + listed * (2 * CHUNK)
        for first in range(0, count, DEPTH):
            pair = first + tl.arange(0, DEPTH)
            rows = _gather(features, tl.load(sources + pair, pair < count, -1), group, channel, W.groups, INPUTS)
            grads = _gather(grad, tl.load(sources + CHUNK + pair, pair < count, -1), group, output, W.groups, OUTPUTS)
            sums = add_product(sums, tl.trans(rows), grads, PRECISION)

    at = (matrix.to(tl.int64) * INPUTS + channel[:, None]) * OUTPUTS + output[None, :]
    tl.store(partials + at, sums, (channel < INPUTS)[:, None] & (output < OUTPUTS)[None, :])


_Filters: TypeAlias = tuple[Tensor, Shape]  # a weight, and the strides that read it as [taps, bundles, inputs, outputs]


def _transposed(filters: _Filters) -> _Filters:
    weight, (taps, bundles, inputs, outputs) = filters
    return weight, (taps, bundles, outputs, inputs)


def _filters_of(call: Call[SparseConvProblem], shape: groups.Bundles) -> Callable[[Tensor], _Filters]:
    """A function that gives the weight and its strides as the kernel reads them.

    It copies the weight only if groups are merged, or if the weight is large and not in the product's dtype.
    """
    p = call.problem
    layout = call.layouts["weight"]
    keeps_dtype = layout.dtype == p.dtype or shape.inputs * shape.outputs <= _CAST_IN_KERNEL
    if keeps_dtype and shape.groups == p.groups:
        tap, channel, output = layout.strides
        strides = (tap, output * shape.outputs, channel, output)
        return lambda weight: (weight, strides)

    def copied(weight: Tensor) -> _Filters:
        filters = groups.bundled(weight.reshape(p.taps, -1, p.groups, p.out_channels // p.groups).transpose(1, 2))
        filters = filters if keeps_dtype else filters.to(stored_dtype(p))
        return filters, filters.stride()

    return copied


class _Product:
    """Launches `_convolve` for a weight of `shape`. The operands' dtypes must be the same in every call."""

    def __init__(self, shape: groups.Bundles, dtype: torch.dtype, rectify: bool = False, eps: float = 0.0) -> None:
        depth = tile(shape.inputs, 16, 128 // dtype.itemsize)
        block = tile(shape.outputs, 16, 128)
        self._programs = shape.groups * blocks(shape.outputs, block)  # for each tile
        self._width = shape.groups * shape.outputs
        self._dtype = dtype
        self._schedule = schedule.Scheduler(shape.taps)
        self._configure = functools.partial(
            _convolve.configure,
            stages=3,
            eps=float(eps),
            W=shape,
            TILE=schedule.TILE,
            RECORD=self._schedule.record,
            DEPTH=depth,
            BLOCK=block,
            RELU=rectify,
        )
        self._launches: registry.Cache[Positional] = registry.cache()

    def __call__(
        self, features: Tensor, filters: _Filters, table: Rulebook, extras: dict[str, Tensor], flip: bool = False
    ) -> Tensor:
        """Return the output rows. `extras` has the operands of `_OPTIONAL` that are given, in that order."""
        weight, strides = filters
        precision = input_precision(self._dtype, sparse_allows_tf32)
        key = (strides, precision, flip, *extras)
        launch = self._launches.get(key)
        if launch is None:
            absent: dict[str, Any] = {name: None for name in _OPTIONAL if name not in extras}
            configured = self._configure(**absent, STRIDES=strides, PRECISION=precision, FLIP=flip)
            launch = registry.remember(self._launches, key, Positional(configured, _STEADY))
        rows = features.shape[0]
        out_rows = table.array.shape[1]
        out = features.new_empty(out_rows, self._width)
        tensors = (features, weight, out, self._schedule(table, rows), *extras.values())
        launch(blocks(out_rows, schedule.TILE) * self._programs, tensors, (rows, out_rows))
        return out


class _TiledForward(Bound[SparseConvProblem]):
    def __init__(self, spec: SparseConvProblem, target: Target) -> None:
        self._shape = groups.bundles_of(spec.taps, spec.groups, spec.channels, spec.out_channels)

    def reshape(self, call: Call[SparseConvProblem]) -> Run:
        p = call.problem
        product = _Product(self._shape, stored_dtype(p), p.relu, p.eps)
        filters = _filters_of(call, self._shape)
        given = [name for name in _OPTIONAL if name in call.layouts]
        layouts = {name: call.layouts[name] for name in ("features", *given)}
        gapped = [name for name, layout in layouts.items() if layout.strides != dense_strides(layout.shape)]

        def run(operands: Operands) -> Tensor:
            if gapped:
                operands = operands | {name: operands[name].contiguous() for name in gapped}
            extras = {name: operands[name] for name in given}
            return product(operands["features"], filters(operands["weight"]), operands["table"], extras)

        return run


class _TiledBackward(Bound[SparseConvProblem]):
    def __init__(self, spec: SparseConvProblem, target: Target) -> None:
        shape = groups.bundles_of(spec.taps, spec.groups, spec.channels, spec.out_channels)
        dtype = stored_dtype(spec)
        input_block = tile(shape.inputs, 16, 64)
        output_block = tile(shape.outputs, 16, 128)
        self._shape = shape
        self._dtype = dtype
        self._product = _Product(shape._replace(inputs=shape.outputs, outputs=shape.inputs), dtype)
        matrix_blocks = blocks(shape.inputs, input_block) * blocks(shape.outputs, output_block)
        self._programs = shape.taps * shape.groups * matrix_blocks  # for each part of the weight's gradient
        self._weight_grad = _weight_grad.configure(
            stages=3,
            W=shape,
            CHUNK=tables.CHUNK,
            DEPTH=128 // dtype.itemsize,
            INPUT_BLOCK=input_block,
            OUTPUT_BLOCK=output_block,
        )

    def reshape(self, call: Call[SparseConvProblem]) -> Run:
        wanted = call.wanted
        filters = _filters_of(call, self._shape)
        group_count = call.problem.groups

        def run(operands: Operands) -> dict[str, Tensor]:
            grad = operands["grad"].to(self._dtype).contiguous()
            grads = {}
            features = operands["features"]
            table = operands["table"]
            if "features" in wanted:
                backwards = _transposed(filters(operands["weight"]))
                grads["features"] = self._features_grad(grad, backwards, table, features.shape[0])
            if "weight" in wanted:
                partials = self._weight_partials(features.contiguous(), grad, table)
                grads["weight"] = groups.unbundled(partials, group_count).transpose(1, 2).flatten(2)
            if "bias" in wanted:
                grads["bias"] = grad.sum(0, dtype=torch.float32)
            return grads

        return run

    def _features_grad(self, grad: Tensor, filters: _Filters, table: Rulebook, rows: int) -> Tensor:
        (firsts, successors), flip = tables.way_back(table, rows)
        return self._product(grad, filters, firsts, {} if successors is None else {"successors": successors}, flip)

    def _weight_partials(self, features: Tensor, grad: Tensor, table: Rulebook) -> Tensor:
        pairs = tables.pairs(table, features.shape[0])
        chunks = pairs["counts"].shape[0]
        parts = min(blocks(_PROGRAMS, self._programs), chunks)
        partials = grad.new_empty((parts, *self._shape), dtype=torch.float32)
        self._weight_grad.enqueue(
            parts * self._programs,
            pairs,
            features=features,
            grad=grad,
            partials=partials,
            parts=parts,
            chunks=chunks,
            PRECISION=input_precision(self._dtype, sparse_allows_tf32),
        )
        return partials


class Forward(Bound[SparseConvProblem]):
    """Uses the channelwise kernels for a depthwise layer, and the implicit GEMM for any other."""

    _chosen: Bound[SparseConvProblem]

    def __init__(self, spec: SparseConvProblem, target: Target) -> None:
        self._chosen = (channelwise.Forward if spec.is_channelwise else _TiledForward)(spec, target)

    def reshape(self, call: Call[SparseConvProblem]) -> Run:
        return self._chosen.reshape(call)


class Backward(Forward):
    def __init__(self, spec: SparseConvProblem, target: Target) -> None:
        self._chosen = (channelwise.Backward if spec.is_channelwise else _TiledBackward)(spec, target)
