"""Batch, group, instance and layer normalisation."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters.layout import channels_first
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import TypedBuilder, dims_of

_WITH_CHANNELS = range(2, 6)


def _or_filled(b: TypedBuilder, given: ir.Value | None, number: int, x: ir.Value) -> ir.Value:
    """`given` or, if it is None, a vector of `number` for each channel of x."""
    return b.Expand(b.like(number, x), b.Shape(x, start=1, end=2)) if given is None else given


def normalize_batch(op: OpCall, x: ir.Value, rank: int, slots: Sequence[str]) -> tuple[ir.Value, ...]:
    """Batch normalisation of x, whose channels come second. `slots` names the scale, bias, mean and variance.

    Returns the result, the new running mean and variance and, in training mode, the batch's mean and inverse deviation.
    """
    b = op.b
    epsilon = float(op.number("epsilon"))
    momentum = op.number("MomentumTensor", "momentum", default=0.9)
    scale = _or_filled(b, op.optional(slots[0]), 1, x)
    bias = _or_filled(b, op.optional(slots[1]), 0, x)
    stored = used = op.tensor(slots[2]), op.tensor(slots[3])
    statistics: tuple[ir.Value, ...] = stored
    testing = op.flag("is_test")
    trainable = op.flag("trainable_statistics")
    if not (op.flag("use_global_stats") or (testing and not trainable)):
        axes = [0, *range(2, rank)]
        centred = b.Sub(x, b.ReduceMean(x, axes))
        used = b.ReduceMean(x, axes, keepdims=0), b.ReduceMean(b.Mul(centred, centred), axes, keepdims=0)
        running = (
            b.Add(b.Mul(old, b.like(momentum, old)), b.Mul(new, b.like(1 - momentum, new)))
            for old, new in zip(stored, used, strict=True)
        )
        statistics = (*running, used[0], b.Reciprocal(b.Sqrt(b.Add(used[1], b.like(epsilon, x)))))
    y = b.BatchNormalization(x, scale, bias, *used, epsilon=epsilon)
    return b.Relu(y) if op.flag("fuse_with_relu") else y, *statistics


@converts("batch_norm /batch_norm_ sync_batch_norm/sync_batch_norm_", "X Mean Variance Scale Bias", "Y")
def batch_norm(op: OpCall) -> ir.Value:
    x, restore = channels_first(op, op.tensor("X"), *_WITH_CHANNELS)
    return restore(normalize_batch(op, x, len(dims_of(x)), ("Scale", "Bias", "Mean", "Variance"))[0])


def _per_channel(op: OpCall, y: ir.Value, rank: int) -> ir.Value:
    """Apply the op's optional `Scale` and `Bias` along the channels of `y`."""
    for op_type, slot in (("Mul", "Scale"), ("Add", "Bias")):
        if (vector := op.optional(slot)) is not None:
            (y,) = op.b.node(op_type, [y, op.b.reshape(vector, [-1] + [1] * (rank - 2))])
    return y


@converts("affine_channel", "X Scale Bias")
def affine_channel(op: OpCall) -> ir.Value:
    x, restore = channels_first(op, op.tensor("X"), *_WITH_CHANNELS)
    return restore(_per_channel(op, x, len(dims_of(x))))


def _standardize(op: OpCall, x: ir.Value) -> ir.Value:
    scale, bias = (_or_filled(op.b, None, number, x) for number in (1, 0))
    return op.b.InstanceNormalization(x, scale, bias, epsilon=float(op.number("epsilon")))


@converts("group_norm", "X Scale Bias", "Y")
def group_norm(op: OpCall) -> ir.Value:
    b = op.b
    x, restore = channels_first(op, op.tensor("X"), *_WITH_CHANNELS)
    y = _standardize(op, b.Reshape(x, [0, op.integer("groups", least=1), -1]))
    return restore(_per_channel(op, b.Reshape(y, b.Shape(x)), len(dims_of(x))))


@converts("instance_norm", "X Scale Bias", "Y")
def instance_norm(op: OpCall) -> ir.Value:
    x = op.tensor("X")
    op.ignore("momentum")  # it keeps no statistics
    return _per_channel(op, _standardize(op, x), len(dims_of(x, 3, 4, 5)))


@converts("layer_norm", "X Scale Bias", "Y")
def layer_norm(op: OpCall) -> ir.Value:
    """`layer_norm`. Paddle stores the scale and bias flattened, so they are reshaped."""
    b = op.b
    x = op.tensor("X")
    axis = op.integer("begin_norm_axis")
    shape = b.Shape(x, start=axis)
    scale = op.optional("Scale")
    bias = op.optional("Bias")
    scale = b.Expand(b.like(1, x), shape) if scale is None else b.Reshape(scale, shape)
    bias = None if bias is None else b.Reshape(bias, shape)
    return b.LayerNormalization(x, scale, bias, axis=axis, epsilon=float(op.number("epsilon")))
