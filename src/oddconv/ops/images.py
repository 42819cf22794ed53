"""What the problems on images have in common."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from oddconv.base.checks import Shape
from oddconv.base.sizes import most
from oddconv.base.window import Window

VAST = 2**30  # kernels address the inside of an image in 32 bits


class ImageSpec(NamedTuple):
    """A problem without its batch and image size, and all that kernels may know of those when they score it."""

    layer: Any
    vast_pixels: bool  # an image, or the reach of the window beyond it, has `VAST` pixels or more
    vast_elements: bool  # the same, counting every channel of the input or the output


class ImageProblem:
    """The base class of problems on images [batch, channels, *size]."""

    batch: int
    channels: int
    size: Shape
    window: Window

    @property
    def out_shape(self) -> Shape:
        raise NotImplementedError

    @cached_property
    def spec(self) -> ImageSpec:
        w = self.window
        reach = most(*map(sum, zip(self.size, w.pad_begin, w.pad_end, w.span, w.stride, strict=True)))
        pixels = most(reach, math.prod(self.size))
        elements = most(pixels, self.channels * most(math.prod(self.size), w.taps), math.prod(self.out_shape[1:]))
        layer = replace(self, batch=None, size=None)  # type: ignore[type-var]
        return ImageSpec(layer, bool(pixels >= VAST), bool(elements >= VAST))
