"""Sites, the coordinates at which a sparse tensor stores values, with their rulebooks, for any framework and device.

Sites never change, so tensors share them and everything derived from them is made once. Nothing that sites
keep refers back to them: a network's rulebooks are freed with its last tensor, not by the cycle collector.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from oddconv.base.checks import Attribute, Ints, Shape, per_axis
from oddconv.base.window import Window
from oddconv.ops.indices import Indices
from oddconv.ops.rulebook import Kind
from oddconv.ops.table import Rulebook


class Geometry(NamedTuple):
    """A rulebook's kind and window. Layers of equal geometry share rulebooks.

    Each field has a value for each axis, except that `padding` may list every beginning and then every end.
    """

    kind: Kind
    kernel_size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape

    @staticmethod
    def of(kind: Kind, window: Window, output_padding: Ints = 0) -> "Geometry":
        extra = per_axis("output_padding", output_padding, window.rank, 0)
        if kind == "submanifold":
            return submanifold(window.kernel, window.dilation)._replace(output_padding=extra)
        return Geometry(kind, window.kernel, window.stride, window.pad_begin + window.pad_end, window.dilation, extra)

    def out_size(self, size: Sequence[int]) -> list[int]:
        """The grid of a strided or transposed layer. It checks nothing, so it takes a traced model's symbols."""
        sizes = []
        for axis, n in enumerate(size):
            span = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
            padding = self.padding[axis] + self.padding[axis - len(size)]
            if self.kind == "transposed":
                sizes.append((n - 1) * self.stride[axis] - padding + span + self.output_padding[axis])
            else:
                sizes.append((n + padding - span) // self.stride[axis] + 1)
        return sizes

    def reversed(self) -> "Geometry":
        """The geometry that leads from this one's outputs back onto its inputs, pair for pair."""
        kind: Kind = "inverse" if self.kind == "strided" else "onto"
        return Geometry(kind, self.kernel_size, self.stride, self.padding, self.dilation, (0,) * len(self.stride))


def submanifold(kernel_size: Sequence[int], dilation: Sequence[int]) -> Geometry:
    ones = (1,) * len(kernel_size)
    zeros = (0,) * len(kernel_size)
    return Geometry("submanifold", tuple(kernel_size), ones, zeros, tuple(dilation), zeros)


# How a framework runs the rulebook operator: from sites, a geometry and any targets, the new sites and the table.
Build: TypeAlias = Callable[["Sites", Geometry, "Sites | None"], tuple[Indices, Rulebook]]
# How it runs the operator that needs no grid: from sites, any targets and the taps' offsets, the table.
LookUp: TypeAlias = Callable[["Sites", "Sites | None", Shape], Rulebook]


class _Built:
    """A layer's rulebook, its output sites (None if they are the input's), and the rulebook that leads back."""

    def __init__(self, rulebook: Rulebook, out: "Sites | None") -> None:
        self.rulebook = rulebook
        self.out = out
        self.back: Rulebook | None = None


class Sites(Indices):
    """Coordinates [n, 1 + rank] on a `grid` whose first axis is the batch. Kernels keep the sorted keys here.

    With an empty `grid`, positions are any integers, and only `onto` applies.
    """

    made_by_layer = False  # if so, they are distinct and inside the grid

    def __init__(self, coords: Any, grid: Shape, known: dict[Hashable, Any] | None = None) -> None:
        super().__init__(coords, known)
        self.grid = grid
        self._built: dict[Hashable, _Built] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Sites, (self.array, self.grid)

    def follow(self, geometry: Geometry, build: Build) -> tuple[Rulebook, "Sites"]:
        """The rulebook and the output sites of a submanifold, strided or transposed layer."""
        key = tuple(geometry)
        built = self._built.get(key)
        if built is None:
            made, rulebook = build(self, geometry, None)
            out = None
            if geometry.kind != "submanifold":
                out = Sites(made.array, (self.grid[0], *geometry.out_size(self.grid[1:])), made.known)
                out.made_by_layer = True
            built = self._built[key] = _Built(rulebook, out)
        return built.rulebook, self if built.out is None else built.out

    def back(self, geometry: Geometry, targets: "Sites", build: Build) -> Rulebook:
        """The rulebook that undoes a layer of `geometry` that received `targets`. These sites are on its grid."""
        built = targets._built.get(tuple(geometry))
        if built is None or built.out is not self:
            return build(self, geometry.reversed(), targets)[1]
        if built.back is None:
            built.back = build(self, geometry.reversed(), targets)[1]
        return built.back

    def onto(self, targets: "Sites", offsets: Shape, look_up: LookUp) -> Rulebook:
        """The rulebook in which each of `targets` reads the sites that are at `offsets` from it."""
        key = targets.derived("identity", object), offsets  # a token, since the targets may lead back here
        if (built := self._built.get(key)) is None:
            built = self._built[key] = _Built(look_up(self, None if targets is self else targets, offsets), None)
        return built.rulebook


def rulebook_attributes(sites: Sites, geometry: Geometry, targets: Sites | None) -> dict[str, Attribute]:
    """The attributes of the rulebook operator for a layer on `sites`, in the operator's order."""
    return {
        "kind": geometry.kind,
        "batch": sites.grid[0],
        "size": sites.grid[1:],
        "target_size": () if targets is None else targets.grid[1:],
        "kernel_size": geometry.kernel_size,
        "stride": geometry.stride,
        "padding": geometry.padding,
        "dilation": geometry.dilation,
        "output_padding": geometry.output_padding,
    }
