"""A layer's window, and the offsets of its taps in the order of MinkowskiEngine's weights."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from oddconv.base.checks import Array, Ints, Shape, per_axis
from oddconv.torch.minkowski.options import RegionType, member

PerAxis: TypeAlias = Ints | Array | Tensor

FEW_TAPS = 7**3  # up to which a list of all the taps, and a table of taps by sites, are the quickest way


class Box(NamedTuple):
    """The offsets `first + j * step` for each `j` below `taps`, on every axis."""

    first: Shape
    step: Shape
    taps: Shape

    def mirrored(self) -> "Box":
        last = (first + step * (count - 1) for first, step, count in zip(*self, strict=True))
        return Box(tuple(-offset for offset in last), self.step, self.taps)

    def offsets(self) -> Shape:
        """Tap after tap."""
        axes = [range(first, first + step * taps, step) for first, step, taps in zip(*self, strict=True)]
        return _first_axis_fastest(axes)


def sizes(name: str, value: PerAxis, dimension: int, minimum: int = 1) -> Shape:
    """One integer for each axis. The original also takes a float that is whole."""
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    return per_axis(name, whole, dimension, minimum)  # type: ignore[arg-type]


def convert_to_int_list(arg: PerAxis, dimension: int) -> list[int]:
    return list(sizes("arg", arg, dimension, minimum=-(2**31)))


def convert_to_int_tensor(arg: PerAxis, dimension: int) -> Tensor:
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)


def check_dimension(dimension: int | None) -> int:
    if dimension is None or dimension not in (1, 2, 3, 4):
        raise ValueError(f"dimension, the number of spatial axes, must be 1, 2, 3 or 4, got {dimension!r}")
    return int(dimension)


class KernelGenerator:
    """A layer's window: a cube or a cross of taps, with a stride and a dilation.

    `is_transpose` has no effect: the layer says which way it goes.

    >>> KernelGenerator(3, region_type=RegionType.HYPER_CROSS, dimension=3).kernel_volume
    7
    """

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: Sequence[RegionType] | None = None,
        dimension: int | None = -1,
    ) -> None:
        self.dimension = check_dimension(dimension)
        self.kernel_size = list(sizes("kernel_size", kernel_size, self.dimension))
        self.kernel_stride = list(sizes("stride", stride, self.dimension))
        self.kernel_dilation = list(sizes("dilation", dilation, self.dimension))
        self.region_type = member("region_type", region_type, RegionType)
        if (
            region_type == RegionType.CUSTOM
            or axis_types is not None
            or (region_offsets is not None and len(region_offsets))
        ):
            raise ValueError(
                "a region must be a HYPER_CUBE or a HYPER_CROSS, with no region_offsets or axis_types; "
                "MinkowskiEngine 0.5 runs no other either"
            )
        if region_type == RegionType.HYPER_CROSS and not all(k % 2 for k in self.kernel_size):
            raise ValueError(f"a HYPER_CROSS needs an odd kernel_size on each axis, got {self.kernel_size}")
        self.region_offsets = torch.empty(0, dtype=torch.int32)
        self.axis_types = None
        self.expand_coordinates = expand_coordinates

    @property
    def kernel_volume(self) -> int:
        if self.region_type == RegionType.HYPER_CROSS:
            return 1 + sum(k - 1 for k in self.kernel_size)
        return math.prod(self.kernel_size)

    @property
    def requires_strided_coordinates(self) -> bool:
        """As in the original, this is true where the stride is 1."""
        return max(self.kernel_stride) == 1

    def get_kernel(self, tensor_stride: PerAxis, is_transpose: bool) -> tuple[RegionType, Tensor, int]:
        """What a manager's `kernel_map` takes, and the number of taps. No stride changes them."""
        sizes("tensor_stride", tensor_stride, self.dimension, minimum=0)
        return self.region_type, self.region_offsets, self.kernel_volume

    def offsets(self, spacing: Shape, backwards: bool = False) -> Shape:
        """The taps' offsets [taps * D], tap after tap, where neighbouring sites are `spacing` apart."""
        steps = tuple(map(operator.mul, self.kernel_dilation, spacing))
        if backwards:
            steps = tuple(map(operator.neg, steps))
        return (_cross if self.region_type == RegionType.HYPER_CROSS else _cube)(tuple(self.kernel_size), steps)

    def sweeps(self, spacing: Shape) -> list[Shape]:
        """Lists of offsets that reach every tap when followed one after another. A large cube goes axis by axis."""
        if self.region_type == RegionType.HYPER_CROSS or self.kernel_volume <= FEW_TAPS:
            return [self.offsets(spacing)]
        (box,) = self.boxes(spacing)
        lines = ([k if axis == along else 1 for axis, k in enumerate(box.taps)] for along in range(self.dimension))
        return [_cube(tuple(line), box.step) for line in lines]

    def boxes(self, spacing: Shape) -> list[Box]:
        """The taps as boxes that share none: a cube, or the centre and the arms of a cross."""
        steps = tuple(d * t for d, t in zip(self.kernel_dilation, spacing, strict=True))
        if self.region_type != RegionType.HYPER_CROSS:
            first = tuple(-(k // 2) * (k % 2) * step for k, step in zip(self.kernel_size, steps, strict=True))
            return [Box(first, steps, tuple(self.kernel_size))]
        boxes = [Box((0,) * self.dimension, steps, (1,) * self.dimension)]
        for along, k in enumerate(self.kernel_size):
            if k > 1:
                first = tuple(step * (axis == along) for axis, step in enumerate(steps))
                arm = Box(first, steps, tuple(k // 2 if axis == along else 1 for axis in range(self.dimension)))
                boxes += arm, arm.mirrored()
        return boxes

    def describe(self) -> str:
        cross = ", region_type=HYPER_CROSS" * (self.region_type == RegionType.HYPER_CROSS)
        return f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, dilation={self.kernel_dilation}{cross}"

    def __repr__(self) -> str:
        return f"KernelGenerator({self.describe()}, expand_coordinates={self.expand_coordinates})"


def _first_axis_fastest(axes: Sequence[Sequence[int]]) -> Shape:
    return tuple(offset for tap in itertools.product(*reversed(axes)) for offset in reversed(tap))


@functools.lru_cache(256)
def _cube(kernel: Shape, steps: Shape) -> Shape:
    """An odd kernel is centred, and an even one starts at its site."""
    axes = [[(j - k // 2 * (k % 2)) * step for j in range(k)] for k, step in zip(kernel, steps, strict=True)]
    return _first_axis_fastest(axes)


@functools.lru_cache(256)
def _cross(kernel: Shape, steps: Shape) -> Shape:
    """The centre, and then each axis: outwards on its far side, and inwards on its near one."""
    offsets = [0] * len(kernel)
    for axis, (k, step) in enumerate(zip(kernel, steps, strict=True)):
        for j in (*range(1, k // 2 + 1), *range(-(k // 2), 0)):
            offsets += [j * step * (other == axis) for other in range(len(kernel))]
    return tuple(offsets)


@functools.lru_cache(256)
def cell_box(cell: Shape, spacing: Shape) -> Box:
    """From a cell's first corner to each place in it that is a multiple of `spacing`."""
    steps = tuple(math.gcd(side, step) for side, step in zip(cell, spacing, strict=True))
    return Box((0,) * len(cell), steps, tuple(side // step for side, step in zip(cell, steps, strict=True)))


@functools.lru_cache(256)
def cell_offsets(cell: Shape, spacing: Shape, backwards: bool = False) -> Shape:
    """The same, tap after tap."""
    offsets = cell_box(cell, spacing).offsets()
    return tuple(-offset for offset in offsets) if backwards else offsets


def corner_offsets(spacing: Shape) -> Shape:
    """From a cell's first corner to all of its corners."""
    return _first_axis_fastest([(0, step) for step in spacing])
