"""The sets of sites that the tensors of one network share, and the rules by which layers find their output's.

Positions stay in the finest units, as clients see them, so a layer is a list of offsets between two sets. Its rulebook
is kept by the sites that it reads.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.ops.checks import Shape
from oddconv.ops.indices import Indices
from oddconv.ops.rulebook import Rulebook
from oddconv.ops.sites import Sites
from oddconv.torch.minkowski import lookups
from oddconv.torch.minkowski.keys import Name
from oddconv.torch.minkowski.regions import KernelGenerator, cell_offsets


class SiteSet(NamedTuple):
    sites: Sites
    spacing: Shape  # divides every position. It is the tensor stride, unless a client gave sites between its multiples.
    root: Indices  # the client's coordinates that these come from, which say what samples there are


class Field(NamedTuple):
    points: Tensor
    root: Indices


class Store:
    def __init__(self, dimension: int) -> None:
        self.dimension, self._ones = dimension, (1,) * dimension
        self.sets: dict[Name, SiteSet] = {}
        self.fields: dict[Name, Field] = {}
        self._origins: dict[Indices, Name] = {}
        self._labels = 0

    def __getitem__(self, name: Name) -> SiteSet:
        if (found := self.sets.get(name)) is None:
            raise ValueError(
                f"the coordinate manager has no sites at tensor stride {list(name[0])} with the label {name[1]!r}; "
                "a key belongs with the manager of the tensor that it came from"
            )
        return found

    def size(self, name: Name) -> int:
        rows: int = self[name].sites.array.shape[0]
        return rows

    def field(self, name: Name) -> Field:
        if (found := self.fields.get(name)) is None:
            raise ValueError(f"the coordinate manager has no field at tensor stride {list(name[0])} under this key")
        return found

    def fresh(self, stride: Shape, label: str = "") -> Name:
        """Strided sites inherit a label, so this one is new at every stride."""
        self._labels += 1
        return stride, f"{label}-{self._labels}" if label else f"set-{self._labels}"

    def _add(self, stride: Shape, label: str, new: SiteSet) -> Name:
        """Under this label if it is free."""
        name = self.fresh(stride, label) if (stride, label) in self.sets else (stride, label)
        self.sets[name] = new
        return name

    def insert(
        self, coords: Tensor, stride: Shape, label: str = "", root: Indices | None = None
    ) -> tuple[Name, lookups.Distinct]:
        """`coords` are int32, and nobody else's."""
        found, spacing = lookups.distinct(coords), stride
        if min(stride) == 0 or (max(stride) > 1 and (lookups.is_recorded() or _strays(coords, stride))):
            spacing = self._ones
        return self._add(stride, label, SiteSet(found.sites, spacing, root or found.sites)), found

    def insert_field(self, points: Tensor, stride: Shape, label: str = "") -> Name:
        """As in the original, floats are rounded to float32 before any is floored."""
        name = self.fresh(stride, label) if (stride, label) in self.fields else (stride, label)
        kept = points.detach().to(torch.float32 if points.is_floating_point() else points.dtype, copy=True)
        self.fields[name] = Field(kept, Indices(lookups.floored("coordinates", kept, self._ones)))
        return name

    def strided(self, name: Name, factors: Shape, label: str = "") -> Name:
        """The floored sites, which inherit the label. A set that is there already serves."""
        source, stride = self[name], scaled(name[0], factors)
        if (out := (stride, label or name[1])) not in self.sets:
            self.sets[out] = SiteSet(lookups.cells(source.sites, stride), stride, source.root)
        return out

    def reached(self, name: Name, window: KernelGenerator, transposed: bool) -> Name:
        """Every site that a tap leads to. A transposed layer that does not expand takes the unlabelled set instead."""
        source, stride = self[name], scaled(name[0], tuple(window.kernel_stride), transposed)
        if not window.expand_coordinates and (stride, "") in self.sets:
            return stride, ""
        if transposed:
            sites = lookups.cells(source.sites, self._ones, window.offsets(stride))
            return self._add(stride, "", SiteSet(sites, tuple(map(math.gcd, source.spacing, stride)), source.root))
        sites = lookups.cells(source.sites, stride, window.offsets(name[0]))
        return self._add(stride, "", SiteSet(sites, stride, source.root))

    def pruned(self, name: Name, rows: Tensor) -> Name:
        source = self[name]
        return self._add(name[0], "pruned", source._replace(sites=Sites(source.sites.array.index_select(0, rows), ())))

    def union(self, names: list[Name]) -> tuple[Name, list[Tensor]]:
        """The new set, and for each of the others the rows that its sites have in it."""
        sets = [self[name] for name in names]
        sites = lookups.cells(Indices(torch.cat([each.sites.array for each in sets])), self._ones)
        roots = list(dict.fromkeys(each.root for each in sets))
        root = roots[0] if len(roots) == 1 else Indices(torch.cat([each.array for each in roots]))
        spacing = tuple(math.gcd(*steps) for steps in zip(*(each.spacing for each in sets), strict=True))
        stride = tuple(map(min, zip(*(name[0] for name in names), strict=True)))
        self.sets[out := self.fresh(stride, "merge")] = SiteSet(sites, spacing, root)
        return out, [lookups.rows_of(sites, each.sites) for each in sets]

    def origin(self, root: Indices) -> Name:
        """A site at the origin for each sample, in ascending order. Equal batches share theirs."""
        if root not in self._origins:
            sites, known = lookups.cells(lookups.batch_only(root.array), self._ones), self._origins.values()
            alike = (
                name for name in known if not lookups.is_recorded() and _equal(self[name].sites.array, sites.array)
            )
            name = next(alike, None) or self._add((0,) * self.dimension, "", SiteSet(sites, self._ones, root))
            self._origins[root] = name
        return self._origins[root]

    def samples(self, sites: Indices, pooled: Name) -> Tensor:
        """For each site, its sample's row in a globally pooled set, or -1."""
        return sites.derived(("samples", pooled), lambda: _lasting_rows(self[pooled].sites, sites))

    def rulebook(self, name: Name, out: Name, window: KernelGenerator, transposed: bool, pools: bool) -> Rulebook:
        """Taps are as far apart as the finer side's sites. Pooling whose kernel is its stride takes the floor cell."""
        fine, coarse = (out, name) if transposed else (name, out)
        if pools and window.kernel_size == window.kernel_stride and min(coarse[0]) > 0:
            offsets = cell_offsets(coarse[0], self[fine].spacing, backwards=transposed)
        else:
            offsets = window.offsets(fine[0], backwards=transposed)
        return self[name].sites.onto(self[out].sites, offsets, lookups.look_up)


def _strays(coords: Tensor, stride: Shape) -> bool:
    return bool((coords % coords.new_tensor((1, *stride))).any())


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)


def _lasting_rows(pooled: Sites, sites: Indices) -> Tensor:
    with lookups.lasting():
        return lookups.rows_of(pooled, lookups.batch_only(sites.array))


def scaled(stride: Shape, factors: Shape, transposed: bool = False) -> Shape:
    """The tensor stride of a layer's output."""
    if min(stride) == 0 and max(factors) > 1:
        raise ValueError("a globally pooled tensor, whose tensor stride is 0, takes no strided layer")
    if not transposed:
        return tuple(t * s for t, s in zip(stride, factors, strict=True))
    if any(t % s for t, s in zip(stride, factors, strict=True)):
        raise ValueError(
            f"a transposed layer's stride {list(factors)} does not divide its input's tensor stride {list(stride)}; "
            "build the input with a larger tensor_stride, and its coordinates scaled to match"
        )
    return tuple(t // s for t, s in zip(stride, factors, strict=True))
