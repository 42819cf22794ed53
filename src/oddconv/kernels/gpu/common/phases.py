"""Which taps of a strided window can reach a cell, along one axis.

Cell `i` of the finer grid meets tap `k` of the window of cell `(i + padding - k * dilation) / stride`, if that
divides. Without dilation only every `stride`-th tap does, so only those are tried.
"""

from typing import NamedTuple

import triton.language as tl

from oddconv.base.window import Window
from oddconv.kernels.gpu.launching import Tile, blocks, device_function


class Axis(NamedTuple):
    """A window along one axis. `tries` is how many taps must be tested to find all those that reach a cell."""

    kernel: int
    stride: int
    padding: int
    dilation: int
    tries: int


def axes_of(w: Window) -> tuple[Axis, ...]:
    axes = zip(w.kernel, w.stride, w.pad_begin, w.dilation, strict=True)
    return tuple(Axis(k, s, pad, d, blocks(k, s) if d == 1 else k) for k, s, pad, d in axes)


@device_function
def tried_tap(fine: Tile, attempt: Tile, A: tl.constexpr) -> Tile:
    """The tap of attempt number `attempt` < `A.tries`. It may lie past the kernel's end."""
    return (fine + A.padding) % A.stride + attempt * A.stride if A.dilation == 1 else attempt


@device_function
def coarse_cell(fine: Tile, tap: Tile, size: Tile, A: tl.constexpr) -> tuple[Tile, Tile]:
    """The cell whose window lays `tap` on `fine`, and whether there is one in a grid of `size`."""
    distance = fine + A.padding - tap * A.dilation
    cell = distance // A.stride  # rounds towards zero, but a negative distance is refused anyway
    return cell, (tap < A.kernel) & (distance >= 0) & (distance % A.stride == 0) & (cell < size)


@device_function
def fine_cell(coarse: Tile, tap: Tile, size: Tile, A: tl.constexpr) -> tuple[Tile, Tile]:
    """The cell under `tap` in the window of `coarse`, and whether it is in a grid of `size`."""
    cell = coarse * A.stride - A.padding + tap * A.dilation
    return cell, (cell >= 0) & (cell < size)
