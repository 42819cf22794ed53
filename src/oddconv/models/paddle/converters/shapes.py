"""Ops that measure, reshape, join, split, repeat or pad a tensor."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.paddle.call import Call
from oddconv.models.paddle.converters.layout import channels_first, channels_last
from oddconv.models.paddle.table import converts
from oddconv.models.paddle.values import LAST, SMALL, TypedBuilder, axis_of, constant, dims_of, dtype_of


@converts("shape /shape64", "Input")
def shape(op: Call) -> ir.Value:
    sizes = op.b.Shape(op.tensor("Input"))
    return sizes if op.op.type == "1.shape64" else op.b.cast(sizes, DataType.INT32)


@converts("size/numel", "Input")
def numel(op: Call) -> ir.Value:
    return op.keep_one_axis(op.b.Size(op.tensor("Input")))


@converts("reshape2/reshape", "X shape")
def reshape(op: Call) -> ir.Value:
    """A 0 keeps that axis, as in ONNX."""
    return op.b.Reshape(op.tensor("X"), op.vector("ShapeTensor", "Shape", "shape"))


@converts("flatten_contiguous_range/flatten")
def flatten(op: Call) -> ir.Value:
    b, x = op.b, op.tensor("X")
    first, last = op.integer("start_axis"), op.integer("stop_axis")
    if not dims_of(x):
        return b.Reshape(x, [1])
    first, last = axis_of(x, first), axis_of(x, last)
    merged = b.ReduceProd(b.Shape(x, start=first, end=last + 1))
    return b.Reshape(x, b.Concat(b.Shape(x, end=first), merged, b.Shape(x, start=last + 1), axis=0), allowzero=1)


@converts("transpose2/transpose")
def transpose(op: Call) -> ir.Value:
    x = op.tensor("X")
    op.ignore("data_format")  # a hint for oneDNN
    perm = [axis_of(x, axis) for axis in op.integers("axis", "perm")]
    if sorted(perm) != list(range(len(dims_of(x)))):
        raise ValueError(f"{perm} is not an order of {len(dims_of(x))} axes")
    return op.b.transpose(x, perm)


@converts("squeeze2/squeeze", "X axes")
def squeeze(op: Call) -> ir.Value:
    """A listed axis that is longer than 1 stays."""
    x = op.tensor("X")
    dims = dims_of(x)
    listed = {axis_of(x, axis) for axis in op.integers("axes")} if dims else set()
    axes = [axis for axis in listed or range(len(dims)) if dims[axis] == 1]
    # The declared result tells whether Paddle took the axes of unknown length to be 1.
    if len(dims) - len(axes) > len(op.declared.dims):
        axes += [axis for axis in listed or range(len(dims)) if dims[axis] < 0]
    return op.keep_one_axis(op.b.Squeeze(x, sorted(axes))) if axes else x


@converts("unsqueeze2/unsqueeze", "X axes")
def unsqueeze(op: Call) -> ir.Value:
    """Each axis is counted in the result so far, not in the final one."""
    x = op.tensor("X")
    for axis in op.integers("AxesTensorList", "AxesTensor", "axes"):
        x = op.b.Unsqueeze(x, [axis])
    return x


@converts("concat", "X axis")
def concat(op: Call) -> ir.Value:
    return op.b.Concat(*op.tensors("X"), axis=op.integer("AxisTensor", "axis"))


@converts("stack", outputs="Y")
def stack(op: Call) -> ir.Value:
    """PIR gathers the sizes of a shape this way, so constants stay constants."""
    tensors, axis = op.tensors("X"), op.integer("axis")
    scalars = [array for array in map(constant, tensors) if array is not None and array.ndim == 0]
    if len(scalars) == len(tensors) <= SMALL and axis in (0, -1):
        return op.b.const(np.stack(scalars).astype(scalars[0].dtype))
    return op.b.Concat(*(op.b.Unsqueeze(tensor, [axis]) for tensor in tensors), axis=axis)


def _split_evenly(op: Call, x: ir.Value, axis: int) -> list[ir.Value]:
    if op.integer("num", default=0) not in (0, op.count):
        raise ValueError(f"num={op.integer('num')}, but the file names {op.count} results")
    return list(op.b.node("Split", [x], {"axis": axis, "num_outputs": op.count}, outputs=op.count))


@converts("/split_with_num", "X axis")
def split_with_num(op: Call) -> list[ir.Value]:
    return _split_evenly(op, op.tensor("X"), op.integer("axis"))


@converts("split", "X sections axis")
def split(op: Call) -> list[ir.Value]:
    """A section of -1 takes what the others leave."""
    b, x, axis = op.b, op.tensor("X"), op.integer("AxisTensor", "axis")
    sections = op.vector("SectionsTensorList", "sections", default=[])
    if op.integer("num", default=0):
        return _split_evenly(op, x, axis)
    if (known := constant(sections)) is None or (known < 0).any():
        rest = b.Sub(b.size(x, axis), b.Add(b.ReduceSum(sections), 1))
        sections = b.Where(b.Equal(sections, -1), rest, sections)
    return list(b.node("Split", [x, sections], {"axis": axis}, outputs=op.count))


@converts("unstack unbind", outputs="Y|Out")
def unstack(op: Call) -> list[ir.Value]:
    axis = op.integer("axis")
    return [op.b.Squeeze(part, [axis]) for part in _split_evenly(op, op.tensor("X"), axis)]


@converts("expand_v2/expand", "X shape")
def expand(op: Call) -> ir.Value:
    """A -1 keeps that axis, as a 1 does in ONNX."""
    return op.b.Expand(op.tensor("X"), op.b.Abs(op.vector("Shape", "expand_shapes_tensor", "shape")))


@converts("expand_as_v2/expand_as", "X Y")
def expand_as(op: Call) -> ir.Value:
    b, other, target = op.b, op.optional("Y"), op.vector("target_shape", default=[])
    return b.Expand(op.tensor("X"), b.Abs(target) if other is None else b.Shape(other))


@converts("tile", "X repeat_times")
def tile(op: Call) -> ir.Value:
    """The shorter of the shape and the repeats is led by ones."""
    b, x = op.b, op.tensor("X")
    repeats, rank = op.vector("RepeatTimes", "repeat_times_tensor", "repeat_times"), len(op.declared.dims)
    if (missing := rank - len(dims_of(x))) > 0:
        x = b.Unsqueeze(x, list(range(missing)))
    return b.Tile(x, b.Slice(b.vector([[1] * rank, repeats]), [-rank], [LAST])) if rank else x


@converts("meshgrid")
def meshgrid(op: Call) -> list[ir.Value]:
    b, vectors = op.b, op.tensors("X")
    sizes = b.vector(b.Size(vector) for vector in vectors)
    trailing = reversed(range(len(vectors)))
    return [b.Expand(b.Reshape(x, [-1] + [1] * count), sizes) for x, count in zip(vectors, trailing, strict=True)]


@converts("flip")
def flip(op: Call) -> ir.Value:
    axes = op.integers("axis")
    return op.b.Slice(op.tensor("X"), [-1] * len(axes), [-LAST] * len(axes), axes, [-1] * len(axes))


def _roll(b: TypedBuilder, x: ir.Value, shift: ir.Value, axis: int) -> ir.Value:
    size = b.size(x, axis)
    return b.Gather(x, b.Mod(b.Sub(b.positions(size), shift), b.Max(size, 1)), axis=axis)


@converts("roll", "X shifts")
def roll(op: Call) -> ir.Value:
    b, x, shifts, axes = op.b, op.tensor("X"), op.vector("ShiftsTensor", "shifts"), op.integers("axis")
    if not axes:
        return b.Reshape(_roll(b, b.Reshape(x, [-1]), shifts, 0), b.Shape(x))
    for position, axis in enumerate(axes):
        x = _roll(b, x, b.Gather(shifts, position), axis)
    return x


@converts("pad", "X pad_value")
def pad(op: Call) -> ir.Value:
    x = op.tensor("X")
    pads = op.integers("paddings", lengths=[2 * len(dims_of(x))])
    return op.b.Pad(x, pads[::2] + pads[1::2], op.scalar(dtype_of(x), "pad_value"))


@converts("pad3d", "X paddings")
def pad3d(op: Call) -> ir.Value:
    """The paddings run left, right, top, bottom, front, back."""
    b, x = op.b, op.tensor("X")
    modes = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    pads = b.Gather(op.vector("Paddings", "paddings"), [4, 2, 0, 5, 3, 1])
    axes = [1, 2, 3] if channels_last(op) else [2, 3, 4]
    value = op.scalar(dtype_of(x), "value", "pad_value", default=0)
    return b.Pad(x, pads, value, axes, mode=modes[op.choice(list(modes), "mode")])


@converts("pixel_shuffle")
def pixel_shuffle(op: Call) -> ir.Value:
    x, restore = channels_first(op, op.tensor("X"), 4)
    return restore(op.b.DepthToSpace(x, blocksize=op.integer("upscale_factor", least=1), mode="CRD"))
