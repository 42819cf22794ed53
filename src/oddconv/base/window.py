"""The sliding window that all three convolutions have in common."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from oddconv.base.checks import Array, Ints, Shape, integers, per_axis


@dataclass(frozen=True)
class Window:
    """A convolution's kernel size, stride, padding and dilation, each with a value for every spatial axis.

    A *tap* is one position of the kernel. On each axis, output `o` reads input `o * stride - pad_begin + k * dilation`
    through tap `k`.
    """

    kernel: Shape
    stride: Shape
    pad_begin: Shape
    pad_end: Shape
    dilation: Shape

    @classmethod
    def of(cls, rank: int, kernel: Ints, stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1) -> "Window":
        """Validate a caller's arguments. `padding` may list all the beginnings and then all the ends."""
        count = len(integers("padding", padding))
        if count not in (1, rank, 2 * rank):
            raise ValueError(
                f"padding must be one integer, {rank} of them, or {2 * rank} (every beginning, then "
                f"every end), got {padding!r}"
            )
        pads = per_axis("padding", padding, max(count, rank), 0)
        return cls(
            per_axis("kernel size", kernel, rank, 1),
            per_axis("stride", stride, rank, 1),
            pads[:rank],
            pads[-rank:],
            per_axis("dilation", dilation, rank, 1),
        )

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def span(self) -> Shape:
        """Cells from the first tap to the last, both included."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def centred(self) -> "Window":
        """The window of a submanifold layer: stride 1, and tap `kernel // 2` on the output's own site."""
        begin = tuple(k // 2 * d for k, d in zip(self.kernel, self.dilation, strict=True))
        end = tuple(span - 1 - b for span, b in zip(self.span, begin, strict=True))
        return Window(self.kernel, (1,) * self.rank, begin, end, self.dilation)

    def displacements(self) -> Array:
        """Each tap's offset from `o * stride`, [taps, rank]: `k * dilation - pad_begin`, taps in row-major order."""
        return _displacements(self.kernel, self.dilation, self.pad_begin)

    def output_size(self, size: Shape) -> Shape:
        axes = zip(size, self.pad_begin, self.pad_end, self.span, self.stride, strict=True)
        result = tuple((n + begin + end - span) // s + 1 for n, begin, end, span, s in axes)
        if any(n < 1 for n in result):
            raise ValueError(
                f"kernel size {self.kernel} with dilation {self.dilation} does not fit an input of size "
                f"{tuple(size)} with padding {self.pad_begin + self.pad_end}; add padding"
            )
        return result

    def transposed_size(self, size: Shape, output_padding: Shape) -> Shape:
        """The output size of the transposed convolution, in which the window slides over the output."""
        for extra, stride, dilation in zip(output_padding, self.stride, self.dilation, strict=True):
            if extra >= max(stride, dilation):
                raise ValueError(
                    f"output_padding {output_padding} must be smaller than either stride {self.stride} "
                    f"or dilation {self.dilation}"
                )
        axes = zip(size, self.pad_begin, self.pad_end, self.span, self.stride, output_padding, strict=True)
        result = tuple((n - 1) * s + span + extra - begin - end for n, begin, end, span, s, extra in axes)
        if any(n < 1 for n in result):
            raise ValueError(
                f"padding {self.pad_begin + self.pad_end} crops the whole output of an input of size "
                f"{tuple(size)}; use less padding"
            )
        return result


@functools.lru_cache(64)
def _displacements(kernel: Shape, dilation: Shape, pad_begin: Shape) -> Array:
    table = np.asarray(np.indices(kernel, np.int64).reshape(len(kernel), -1).T * dilation - pad_begin)
    table.flags.writeable = False
    return table
