"""What decides a layer's output sites."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oddconv.ops.checks import Shape
from oddconv.ops.rulebook import Kind


class Geometry(NamedTuple):
    """A rulebook's kind and window, with a value for each axis. Layers of equal geometry share rulebooks."""

    kind: Kind
    kernel_size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape


def submanifold(kernel_size: Sequence[int], dilation: Sequence[int]) -> Geometry:
    ones, zeros = (1,) * len(kernel_size), (0,) * len(kernel_size)
    return Geometry("submanifold", tuple(kernel_size), ones, zeros, tuple(dilation), zeros)


def geometry_of(layer: Any) -> Geometry:
    """The geometry of a convolution or pooling layer, by the attributes that spconv and mmcv give it too."""
    if layer.subm:
        return submanifold(layer.kernel_size, layer.dilation)
    window = tuple(layer.kernel_size), tuple(layer.stride), tuple(layer.padding), tuple(layer.dilation)
    if getattr(layer, "transposed", False):
        return Geometry("transposed", *window, tuple(layer.output_padding))
    return Geometry("inverse" if getattr(layer, "inverse", False) else "strided", *window, (0,) * layer.ndim)
