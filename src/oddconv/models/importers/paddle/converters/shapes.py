"""Ops that measure, reshape, join, split, repeat or pad a tensor."""

import functools

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.importers.paddle import ranks
from oddconv.models.importers.paddle.call import OpCall
from oddconv.models.importers.paddle.converters.layout import channels_first, channels_last
from oddconv.models.importers.paddle.table import converts
from oddconv.models.importers.paddle.values import LAST, SMALL, TypedBuilder, axis_of, constant, dims_of, dtype_of


@converts("shape /shape64", "Input")
def shape(op: OpCall) -> ir.Value:
    sizes = op.b.Shape(op.tensor("Input"))
    return sizes if op.op.type == "1.shape64" else op.b.cast(sizes, DataType.INT32)


@converts("size/numel", "Input")
def numel(op: OpCall) -> ir.Value:
    return op.keep_one_axis(op.b.Size(op.tensor("Input")))


@converts("reshape2/reshape", "X shape")
def reshape(op: OpCall) -> ir.Value:
    """`reshape`. A size of 0 keeps that axis, as in ONNX."""
    return ranks.closed(op.b.Reshape(op.tensor("X"), op.vector("ShapeTensor", "Shape", "shape")))


@converts("flatten_contiguous_range/flatten")
def flatten(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    first = op.integer("start_axis")
    last = op.integer("stop_axis")
    if not dims_of(x):
        return b.Reshape(x, [1])
    first = axis_of(x, first)
    last = axis_of(x, last)
    merged = b.ReduceProd(b.Shape(x, start=first, end=last + 1))
    return b.Reshape(x, b.Concat(b.Shape(x, end=first), merged, b.Shape(x, start=last + 1), axis=0), allowzero=1)


@converts("transpose2/transpose")
def transpose(op: OpCall) -> ir.Value:
    x = op.tensor("X")
    op.ignore("data_format")  # a hint for oneDNN
    perm = [axis_of(x, axis) for axis in op.integers("axis", "perm")]
    if sorted(perm) != list(range(len(dims_of(x)))):
        raise ValueError(f"{perm} is not an order of {len(dims_of(x))} axes")
    return op.b.transpose(x, perm)


@converts("squeeze2/squeeze", "X axes")
def squeeze(op: OpCall) -> ir.Value:
    """`squeeze`: remove the listed axes, or all, whose length is 1 at run time. `ranks` covers the uncertain rank."""
    b = op.b
    x = op.tensor("X")
    axes = op.integers("axes")
    dims = dims_of(x)
    listed = sorted({axis_of(x, axis) for axis in axes} or range(len(dims))) if dims else []
    certain, free = ([axis for axis in listed if dims[axis] == size] for size in (1, -1))
    if not free:
        return op.keep_one_axis(b.Squeeze(x, certain)) if certain else x

    def remaining() -> ir.Value:
        sizes = b.Shape(x)
        return b.Compress(sizes, b.Or(b.Not(b.Equal(sizes, 1)), ~np.isin(range(len(dims)), listed)))

    actual = op.keep_one_axis(b.Reshape(x, remaining(), allowzero=1))
    b.label += " (later ops need the number of axes that the file declares for its result)"
    if len(dims) - len(certain) > len(op.declared.dims):  # Paddle took the free axes to be 1
        checked = b.Squeeze(x, sorted(certain + free))
    else:
        checked = b.Reshape(x, b.Reshape(remaining(), [len(dims) - len(certain)]), allowzero=1)
    op.scope.open_ranks.append(ranks.OpenRank(actual, op.keep_one_axis(checked)))
    return actual


@converts("unsqueeze2/unsqueeze", "X axes")
def unsqueeze(op: OpCall) -> ir.Value:
    """`unsqueeze`. The axes are inserted one by one, so each counts in the result so far, unlike in ONNX."""
    x = op.tensor("X")
    for axis in op.integers("AxesTensorList", "AxesTensor", "axes"):
        x = op.b.Unsqueeze(x, [axis])
    return x


@converts("concat", "X axis")
def concat(op: OpCall) -> ir.Value:
    return op.b.Concat(*op.tensors("X"), axis=op.integer("AxisTensor", "axis"))


@converts("stack", outputs="Y")
def stack(op: OpCall) -> ir.Value:
    """`stack`. Constant scalars give a constant, since PIR builds shapes this way."""
    tensors = op.tensors("X")
    axis = op.integer("axis")
    scalars = [array for array in map(constant, tensors) if array is not None and array.ndim == 0]
    if len(scalars) == len(tensors) <= SMALL and axis in (0, -1):
        return op.b.const(np.stack(scalars).astype(scalars[0].dtype))
    return op.b.Concat(*(op.b.Unsqueeze(tensor, [axis]) for tensor in tensors), axis=axis)


def _split_evenly(op: OpCall, x: ir.Value, axis: int) -> list[ir.Value]:
    if op.integer("num", default=0) not in (0, op.count):
        raise ValueError(f"num={op.integer('num')}, but the file names {op.count} results")
    return list(op.b.node("Split", [x], {"axis": axis, "num_outputs": op.count}, outputs=op.count))


@converts("/split_with_num", "X axis")
def split_with_num(op: OpCall) -> list[ir.Value]:
    return _split_evenly(op, op.tensor("X"), op.integer("axis"))


@converts("split", "X sections axis")
def split(op: OpCall) -> list[ir.Value]:
    """`split`, into `num` equal parts or into `sections`. A section of -1 takes the remainder."""
    b = op.b
    x = op.tensor("X")
    axis = op.integer("AxisTensor", "axis")
    sections = op.vector("SectionsTensorList", "sections", default=[])
    if op.integer("num", default=0):
        return _split_evenly(op, x, axis)
    if (known := constant(sections)) is None or (known < 0).any():
        rest = b.Sub(b.size(x, axis), b.Add(b.ReduceSum(sections), 1))
        sections = b.Where(b.Equal(sections, -1), rest, sections)
    return list(b.node("Split", [x, sections], {"axis": axis}, outputs=op.count))


@converts("unstack unbind", outputs="Y|Out")
def unstack(op: OpCall) -> list[ir.Value]:
    axis = op.integer("axis")
    return [op.b.Squeeze(part, [axis]) for part in _split_evenly(op, op.tensor("X"), axis)]


@converts("expand_v2/expand", "X shape")
def expand(op: OpCall) -> ir.Value:
    """`expand`. A size of -1 keeps that axis, as a 1 does in ONNX."""
    return op.b.Expand(op.tensor("X"), op.b.Abs(op.vector("Shape", "expand_shapes_tensor", "shape")))


@converts("expand_as_v2/expand_as", "X Y")
def expand_as(op: OpCall) -> ir.Value:
    b = op.b
    other = op.optional("Y")
    target = op.vector("target_shape", default=[])
    return b.Expand(op.tensor("X"), b.Abs(target) if other is None else b.Shape(other))


@converts("broadcast_tensors")
def broadcast_tensors(op: OpCall) -> list[ir.Value]:
    b = op.b
    tensors = op.tensors("X")
    common = b.Shape(functools.reduce(lambda x, other: b.Expand(x, b.Shape(other)), tensors))
    return [b.Expand(x, common) for x in tensors]


@converts("repeat_interleave")
def repeat_interleave(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    axis = op.integer("dim", "axis")
    repeats = op.integer("Repeats", "repeats", least=1)
    op.ignore("output_size")  # a hint
    return b.Gather(x, b.Div(b.positions(b.Mul(b.size(x, axis), repeats)), repeats), axis=axis)


@converts("tile", "X repeat_times")
def tile(op: OpCall) -> ir.Value:
    """`tile`. The shorter of the shape and the repeats is padded with leading ones."""
    b = op.b
    x = op.tensor("X")
    repeats = op.vector("RepeatTimes", "repeat_times_tensor", "repeat_times")
    rank = len(op.declared.dims)
    if (missing := rank - len(dims_of(x))) > 0:
        x = b.Unsqueeze(x, list(range(missing)))
    return b.Tile(x, b.Slice(b.vector([[1] * rank, repeats]), [-rank], [LAST])) if rank else x


@converts("meshgrid")
def meshgrid(op: OpCall) -> list[ir.Value]:
    b = op.b
    vectors = op.tensors("X")
    sizes = b.vector(b.Size(vector) for vector in vectors)
    trailing = reversed(range(len(vectors)))
    return [b.Expand(b.Reshape(x, [-1] + [1] * count), sizes) for x, count in zip(vectors, trailing, strict=True)]


@converts("flip")
def flip(op: OpCall) -> ir.Value:
    axes = op.integers("axis")
    return op.b.Slice(op.tensor("X"), [-1] * len(axes), [-LAST] * len(axes), axes, [-1] * len(axes))


def _roll(b: TypedBuilder, x: ir.Value, shift: ir.Value, axis: int) -> ir.Value:
    size = b.size(x, axis)
    return b.Gather(x, b.Mod(b.Sub(b.positions(size), shift), b.Max(size, 1)), axis=axis)


@converts("roll", "X shifts")
def roll(op: OpCall) -> ir.Value:
    b = op.b
    x = op.tensor("X")
    shifts = op.vector("ShiftsTensor", "shifts")
    axes = op.integers("axis")
    if not axes:
        return b.Reshape(_roll(b, b.Reshape(x, [-1]), shifts, 0), b.Shape(x))
    for position, axis in enumerate(axes):
        x = _roll(b, x, b.Gather(shifts, position), axis)
    return x


@converts("pad", "X pad_value")
def pad(op: OpCall) -> ir.Value:
    x = op.tensor("X")
    pads = op.integers("paddings", lengths=[2 * len(dims_of(x))])
    return op.b.Pad(x, pads[::2] + pads[1::2], op.scalar(dtype_of(x), "pad_value"))


@converts("pad3d", "X paddings")
def pad3d(op: OpCall) -> ir.Value:
    """`pad3d`, whose paddings run left, right, top, bottom, front, back."""
    b = op.b
    x = op.tensor("X")
    modes = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}
    pads = b.Gather(op.vector("Paddings", "paddings"), [4, 2, 0, 5, 3, 1])
    axes = [1, 2, 3] if channels_last(op) else [2, 3, 4]
    value = op.scalar(dtype_of(x), "value", "pad_value", default=0)
    if (mode := op.choice([*modes, "circular"], "mode")) in modes:
        return b.Pad(x, pads, value, axes, mode=modes[mode])
    for position, axis in enumerate(axes):  # an older ONNX Runtime's Pad wraps round only once
        size = b.size(x, axis)
        before = b.Gather(pads, position)
        after = b.Gather(pads, 3 + position)
        x = b.Gather(x, b.Mod(b.Range(b.Neg(before), b.Add(size, after), 1), size), axis=axis)
    return x


@converts("pixel_shuffle")
def pixel_shuffle(op: OpCall) -> ir.Value:
    x, restore = channels_first(op, op.tensor("X"), 4)
    return restore(op.b.DepthToSpace(x, blocksize=op.integer("upscale_factor", least=1), mode="CRD"))


def _regroup_channels(b: TypedBuilder, x: ir.Value, groups: int) -> ir.Value:
    """Reorder the channels from (group, member) to (member, group)."""
    return b.Gather(x, b.Reshape(b.Transpose(b.Reshape(b.positions(b.size(x, 1)), [groups, -1])), [-1]), axis=1)


@converts("pixel_unshuffle")
def pixel_unshuffle(op: OpCall) -> ir.Value:
    x, restore = channels_first(op, op.tensor("X"), 4)
    factor = op.integer("downscale_factor", least=1)
    return restore(_regroup_channels(op.b, op.b.SpaceToDepth(x, blocksize=factor), factor * factor))


@converts("channel_shuffle")
def channel_shuffle(op: OpCall) -> ir.Value:
    x, restore = channels_first(op, op.tensor("X"), 4)
    return restore(_regroup_channels(op.b, x, op.integer("groups", least=1)))


@converts("tril_triu/tril /triu")
def triangle(op: OpCall) -> ir.Value:
    lower = op.flag("lower", default=op.op.type != "1.triu")
    return op.b.Trilu(op.tensor("X"), op.integer("diagonal"), upper=not lower)


@converts("unfold", outputs="Y")
def unfold(op: OpCall) -> ir.Value:
    """`unfold`, or im2col, to [N, C * kh * kw, windows]. The paddings run top, left, bottom, right."""
    b = op.b
    x = op.tensor("X")
    kernel, strides, dilations = (
        op.integers(n, lengths=[2], least=1) for n in ("kernel_sizes", "strides", "dilations")
    )
    x = b.Pad(x, op.integers("paddings", lengths=[4], least=0), None, [2, 3])
    for axis in (1, 0):
        starts = b.Range(0, b.Sub(b.size(x, 2 + axis), (kernel[axis] - 1) * dilations[axis]), strides[axis])
        taps = b.Unsqueeze(b.Mul(b.positions(kernel[axis]), dilations[axis]), [1])
        x = b.Gather(x, b.Add(taps, starts), axis=2 + axis)
    windows = b.Mul(b.size(x, 3), b.size(x, 5))
    return b.Reshape(b.Transpose(x, perm=[0, 1, 2, 4, 3, 5]), b.vector([0, -1, windows]))
