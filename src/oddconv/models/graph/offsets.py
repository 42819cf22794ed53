"""Letting a deformable node read its offsets and mask straight from the tensor that they were cut from.

Exports split, reorder and rejoin the channels of one convolution's output. To see through any spelling of
that, the nodes in between are replayed on an array of channel numbers.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from oddconv.base.checks import Array
from oddconv.models import schema
from oddconv.models.graph import constants
from oddconv.models.onnx_tools import graphs

_MAX_DEPTH = 8
_MAX_CHANNELS = 2**20


class _Traced(NamedTuple):
    """A value [N, *middle, *size] whose planes are channels of `source`."""

    source: ir.Value
    channels: Array  # [1, *middle, *ones]: a channel's number, or its complement after a sigmoid


def fold_offset_packing(graph: ir.Graph) -> None:
    """Let each `DeformConv` read offsets and mask from one packed tensor, where both were cut from it."""
    for node in [node for node in graph if graphs.is_ours(node, schema.DEFORM_CONV)]:
        given = graphs.operands(node)
        attrs = graphs.typed_attributes(node, schema.DEFORM_CONV)
        rank = len(graphs.dims(given["weight"]) or ()) - 2
        tracer = _Tracer(rank)
        parts = [tracer.trace(given[name], _MAX_DEPTH) for name in ("offset", "mask") if name in given]
        packed = len(parts) == 2 or attrs.offset_layout != "pairs"
        if rank > 0 and packed and not attrs.mask_sigmoid and (whole := _joined(parts, rank)):
            _read_packed(node, whole, rank)


def _joined(parts: list[_Traced | None], rank: int) -> _Traced | None:
    """The traced offsets and mask as one list of channels, or None unless both come from the same tensor."""
    found = [part for part in parts if part is not None and part.channels.ndim == rank + 2]
    if len(found) != len(parts) or any(part.source is not found[0].source for part in found):
        return None
    if len(found) == 2 and found[0].channels.size != rank * found[1].channels.size:
        return None
    return _Traced(found[0].source, np.concatenate([part.channels.ravel() for part in found]))


def _order(layout: str, points: int, rank: int) -> Array:
    """The channel that holds each (point, axis) offset."""
    order = np.arange(points * rank)
    return order.reshape(rank, points)[::-1].T.ravel() if layout == "planes_mask" else order


def _read_packed(node: ir.Node, whole: _Traced, rank: int) -> None:
    """Make the node read the source tensor directly, if its channel order is one of the packed layouts."""
    points, rest = divmod(whole.channels.size, rank + 1)
    if rest or graphs.size(whole.source, 1) != whole.channels.size:
        return
    offsets = whole.channels[_order(graphs.typed_attributes(node, schema.DEFORM_CONV).offset_layout, points, rank)]
    mask = whole.channels[points * rank :]
    last = np.arange(points * rank, whole.channels.size)
    layouts = [name for name in ("pairs_mask", "planes_mask") if np.array_equal(offsets, _order(name, points, rank))]
    if layouts and (np.array_equal(mask, last) or np.array_equal(mask, ~last)):
        graphs.set_operand(node, "offset", whole.source)
        graphs.set_operand(node, "mask", None)
        node.attributes["offset_layout"] = ir.AttrString("offset_layout", layouts[0])
        node.attributes["mask_sigmoid"] = ir.AttrInt64("mask_sigmoid", int(mask[0] < 0))


class _Tracer:
    """Follows values back through nodes that only move channels, and through a sigmoid, to their source."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._done: dict[ir.Value, _Traced | None] = {}

    def trace(self, value: ir.Value | None, depth: int) -> _Traced | None:
        """A value's source and channels, at most `depth` nodes back. One that cannot be followed is its own source."""
        if value is None:
            return None
        if value not in self._done:
            node = value.producer()
            channels = graphs.size(value, 1)
            traced = self._replay(node, value, depth - 1) if node and node.domain == "" and depth else None
            if (
                traced is None
                and len(graphs.dims(value) or ()) == self._rank + 2
                and 0 < (channels or 0) < _MAX_CHANNELS
            ):
                traced = _Traced(value, np.arange(channels or 0).reshape(1, -1, *(1,) * self._rank))
            self._done[value] = traced
        return self._done[value]

    def _replay(self, node: ir.Node, value: ir.Value, depth: int) -> _Traced | None:
        if node.op_type not in ("Sigmoid", "Split", "Concat", "Slice", "Gather", "Reshape", "Transpose"):
            return None
        parts = [self.trace(each, depth) for each in (node.inputs if node.op_type == "Concat" else node.inputs[:1])]
        found = [part for part in parts if part is not None]
        if not found or len(found) != len(parts) or any(part.source is not found[0].source for part in found):
            return None
        source, channels = found[0]
        shape = graphs.dims(value) or ()
        original = graphs.dims(source) or ()
        middle = graphs.fixed(shape[1 : -self._rank])
        if not middle or not self._moves_only_channels(node, channels.ndim, shape, original):
            return None
        expected = (1, *middle, *(1,) * self._rank)
        result: Array | None
        if node.op_type == "Sigmoid":
            result = ~channels if (channels >= 0).all() else None
        elif node.op_type == "Reshape":
            result = channels.reshape(expected) if np.prod(middle) == channels.size else None
        elif node.op_type == "Split":
            axis = graphs.attributes(node).get("axis", 0)
            start = sum(graphs.size(earlier, axis) or 0 for earlier in node.outputs[: value.index()])
            result = channels.take(range(start, start + expected[axis]), axis)
        else:
            result = constants.call(node, *(part.channels for part in found))
        return _Traced(source, result) if result is not None and result.shape == expected else None

    def _moves_only_channels(self, node: ir.Node, ndim: int, shape: graphs.Dims, original: graphs.Dims) -> bool:
        """Whether a node leaves the batch and the spatial axes of its `ndim`-axis input as they are."""
        attrs = graphs.attributes(node)
        outer = (0, *range(-self._rank, 0))
        if node.op_type == "Reshape":
            return all(shape[axis] is not None and shape[axis] == original[axis] for axis in outer)
        if node.op_type == "Transpose":
            moved = [axis for axis, to in enumerate(attrs.get("perm", (-1,))) if axis != to]
        elif node.op_type == "Slice":
            given = graphs.constant(graphs.padded_inputs(node, 4)[3])
            moved = attrs.get("axes", [0]) if given is None else given.tolist()
        else:
            moved = [] if node.op_type == "Sigmoid" else [attrs.get("axis", 0)]
        return all(0 < axis % ndim < ndim - self._rank for axis in moved)
