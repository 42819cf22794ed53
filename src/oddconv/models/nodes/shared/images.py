"""Base classes for the steps of nodes on dense images."""

from typing import TypeVar

import onnx_ir as ir

from oddconv.base.checks import Array, Attribute, Shape
from oddconv.models import schema
from oddconv.models.nodes.shared.step import OperatorStep
from oddconv.models.onnx_tools import graphs
from oddconv.models.schema import A, ConvAttributes

C = TypeVar("C", bound=ConvAttributes)


class ImageStep(OperatorStep[A]):
    """A step whose result may be channels-first or channels-last in memory, as suits the nodes that read it."""

    def __init__(self, node: ir.Node, attrs: A) -> None:
        super().__init__(node, attrs)
        order = _wants_channels_last(node.outputs[0])
        # A result that only the caller reads keeps the order of the caller's input.
        follows_input = order is None and graphs.operands(node)["x"].is_graph_input()
        self._order = {} if follows_input else {"channels_last": bool(order)}


class ConvStep(ImageStep[C]):
    """A dense convolution. Its padding may follow from the input's size, so it is worked out for each new size."""

    def __init__(self, node: ir.Node, attrs: C) -> None:
        super().__init__(node, attrs)
        self._latest: tuple[object, dict[str, Attribute], Shape] = (None, {}, ())

    def sized(self, x: Shape, weight: Shape) -> tuple[dict[str, Attribute], Shape]:
        """The operator's attributes and the result's shape, for an input and a weight of these shapes."""
        raise NotImplementedError

    def _for_sizes(self, operands: dict[str, Array]) -> tuple[object, dict[str, Attribute], Shape]:
        """(input shapes, attributes, output shape), from `sized`. The latest answer is cached."""
        shapes = (operands["x"].shape, operands["weight"].shape)
        latest = self._latest
        if latest[0] != shapes:
            attributes, out_shape = self.sized(*shapes)
            latest = self._latest = shapes, {**attributes, **self._order, "relu": bool(self.attrs.relu)}, out_shape
        return latest

    def attributes(self, operands: dict[str, Array]) -> dict[str, Attribute]:
        return self._for_sizes(operands)[1]

    def out_shape(self, operands: dict[str, Array], attributes: dict[str, Attribute]) -> Shape:
        return self._for_sizes(operands)[2]


def _wants_channels_last(value: ir.Value) -> bool | None:
    """True if only deformable nodes sample a value, since they read whole pixels. None if no node reads it."""
    uses = [use for use in value.uses() if not use.node.outputs[0].is_graph_output()]
    samples = [graphs.is_ours(node, schema.DEFORM_CONV, schema.DEFORM_AGGREGATE) and index == 0 for node, index in uses]
    return all(samples) if uses else None
