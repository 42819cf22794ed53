"""What the Triton kernels on images share: the problems that they accept, and their run-time size arguments."""

from typing import TypedDict

from oddconv.base.checks import Shape
from oddconv.dispatch.binding import Bound
from oddconv.dispatch.kernel import Declined, Score
from oddconv.kernels.gpu.device import Target
from oddconv.ops.images import ImageSpec
from oddconv.ops.operator import P


class OnImages(Bound[P]):
    """The base of the image kernels. It declines what they cannot run, which then goes to the fallback."""

    @staticmethod
    def score(spec: ImageSpec, target: Target) -> float | Declined:
        if spec.layer.window.rank != 2:
            return Declined(f"needs 2 spatial axes, got {spec.layer.window.rank}")
        if getattr(spec.layer, "border", None) == "edge":
            return Declined("does not take the border rule 'edge'")
        if spec.vast_elements:  # a batch is addressed in 64 bits, but one image in 32, which saves registers
            return Declined("needs images of fewer than 2**30 elements")
        return Score.TUNED


class Sizes(TypedDict):
    """The image sizes, which are launch arguments, so that a new size compiles nothing."""

    height: int
    width: int
    out_height: int
    out_width: int


def sizes_of(size: Shape, out_size: Shape) -> Sizes:
    return Sizes(height=size[0], width=size[1], out_height=out_size[0], out_width=out_size[1])
