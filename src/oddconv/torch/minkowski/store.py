"""The sets of sites that the tensors of one network share, and the rules by which layers find their output's.

Positions stay in the finest units, as clients see them, so a layer is a list of offsets between two sets. Its rulebook
is kept by the sites that it reads.
"""

import math
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.base.checks import Shape
from oddconv.ops.indices import Indices
from oddconv.ops.sites import Sites
from oddconv.ops.table import Rulebook
from oddconv.torch.minkowski import lookups, pickles
from oddconv.torch.minkowski.keys import Name
from oddconv.torch.minkowski.lineage import Lineage, merged
from oddconv.torch.minkowski.regions import KernelGenerator, cell_offsets


class SiteSet(NamedTuple):
    sites: Sites
    spacing: Shape  # divides every position. It is the tensor stride, unless a client gave sites between its multiples.
    root: Indices  # the client's coordinates that these come from, which say what samples there are


class Field(NamedTuple):
    points: Tensor
    root: Indices


class Store:
    """A manager's sets of sites and fields of points, each under its tensor stride and label."""

    def __init__(self, dimension: int) -> None:
        self.dimension = dimension
        self._ones = (1,) * dimension
        self.sets: dict[Name, SiteSet] = {}
        self.fields: dict[Name, Field] = {}
        self._origins: dict[Indices, Name] = {}
        self._lineages: dict[Name, Lineage] = {}
        self._given: set[Name] = set()  # by a client, and not made by a layer
        self._labels = 0

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(pickles.store_state(state))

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
        name = stride, f"{label or 'set'}-{self._labels}"
        return self.fresh(stride, label) if name in self.sets else name

    def _free(self, stride: Shape, label: str) -> Name:
        """With this label, unless it is taken."""
        return self.fresh(stride, label) if (stride, label) in self.sets else (stride, label)

    def _add(self, name: Name, new: SiteSet, lineage: Lineage) -> Name:
        self.sets[name] = new
        self._lineages[name] = lineage
        lineage.add(name)
        return name

    def _add_reached(self, source: Name, stride: Shape, new: SiteSet) -> Name:
        lineage = self._lineages[source]
        name = self._free(stride, lineage.homes[0].label)
        return self._add(name, new, lineage.reaching(name))

    def _new_set(self, coords: Tensor, stride: Shape, root: Indices | None) -> tuple[SiteSet, lookups.Distinct]:
        """`coords` are int32, and nobody else's."""
        found = lookups.distinct(coords)
        spacing = stride
        if min(stride) == 0 or (max(stride) > 1 and (lookups.is_recorded() or _strays(coords, stride))):
            spacing = self._ones
        return SiteSet(found.sites, spacing, root or found.sites), found

    def insert(
        self, coords: Tensor, stride: Shape, label: str = "", root: Indices | None = None
    ) -> tuple[Name, lookups.Distinct]:
        """A client's sites, as a new cloud."""
        new, found = self._new_set(coords, stride, root)
        name = self._free(stride, label)
        self._given.add(name)
        return self._add(name, new, Lineage.of_cloud(name[1])), found

    def insert_voxels(self, field: Name, stride: Shape, label: str) -> tuple[Name, lookups.Distinct]:
        """Those that a field's points lie in. Its first voxels of each size are one cloud, as if by strided layers."""
        root = self.field(field).root
        name, found = self.insert(lookups.floored("coordinates", root.array, stride), stride, label, root)
        lineage = root.derived("lineage", lambda: self._lineages[name])
        if stride not in lineage.floors:
            self._add(name, self.sets[name], lineage)
        return name, found

    def insert_targets(self, source: Name, coords: Tensor, stride: Shape) -> Name:
        """The sites that a client asks a layer for."""
        return self._add_reached(source, stride, self._new_set(coords, stride, None)[0])

    def insert_field(self, points: Tensor, stride: Shape, label: str = "") -> Name:
        """As in the original, points near the origin are rounded to float32 before any is floored."""
        name = self.fresh(stride, label) if (stride, label) in self.fields else (stride, label)
        kept = points.detach()
        if kept.dtype == torch.float64:
            kept = lookups.near_or_exact(kept.float(), kept)
        else:
            kept = kept.to(torch.float32 if kept.is_floating_point() else kept.dtype, copy=True)
        self.fields[name] = Field(kept, Indices(lookups.floored("coordinates", kept, self._ones)))
        return name

    def strided(self, name: Name, factors: Shape, label: str = "") -> Name:
        """The floored sites, which inherit the label. Another set with that key serves only if it has those sites."""
        source = self[name]
        stride = scaled(name[0], factors)
        lineage = self._lineages[name]
        if label and label != lineage.label:
            lineage = lineage.branch(label)
        if (out := lineage.floors.get(stride)) is not None:
            return out
        sites = lookups.cells(source.sites, stride)
        out = stride, lineage.label
        if out in self.sets and lookups.can_read() and _same_sites(self.sets[out].sites, sites):
            lineage.add(out)
            return out
        return self._add(self._free(*out), SiteSet(sites, stride, source.root), lineage)

    def reached(self, name: Name, window: KernelGenerator, transposed: bool) -> Name:
        """Every site that a tap leads to. A transposed layer that does not expand takes its cloud's sites instead."""
        source = self[name]
        stride = scaled(name[0], tuple(window.kernel_stride), transposed)
        if not window.expand_coordinates and (out := self._landing(name, stride)) is not None:
            return out
        if not transposed:
            sites = lookups.cells(source.sites, stride, window.offsets(name[0]))
            return self._add_reached(name, stride, SiteSet(sites, stride, source.root))
        sites = source.sites
        for offsets in window.sweeps(stride):
            sites = lookups.cells(sites, self._ones, offsets)
        spacing = tuple(map(math.gcd, source.spacing, stride))
        return self._add_reached(name, stride, SiteSet(sites, spacing, source.root))

    def _landing(self, name: Name, stride: Shape) -> Name | None:
        """The sites at `stride` of the cloud that a set belongs to, if it has any.

        Clients also rebuild a layer's result from its coordinates, or from some of them. That looks like a new cloud,
        but belongs to the manager's first one, and only its sites can tell.
        """
        lineage = self._lineages[name]
        first = (stride, "")
        own = lineage.landing(stride) or self._joint_landing(lineage, stride)
        if own == first or first not in self.sets or self._lineages[first].clouds == lineage.clouds:
            return own
        if own is not None and (own not in self._given or first in self._given):
            return own
        return first if self._comes_from(own or name, first) else own

    def _joint_landing(self, lineage: Lineage, stride: Shape) -> Name | None:
        """For a union of clouds that each have sites at `stride`, the union of those."""
        if not all(stride in cloud.sets for cloud in lineage.clouds):
            return None
        union, _ = self.union([cloud.sets[stride] for cloud in lineage.clouds])
        out = lineage.homes[0].sets[stride] = self._lineages[union].landing(stride) or union
        return out

    def _comes_from(self, coarse: Name, fine: Name) -> bool:
        """Whether each site of one set is the floor of a site of the other."""
        if not lookups.can_read():
            raise ValueError(
                "a transposed layer that is being traced or exported cannot tell whether its input belongs with the "
                f"manager's other sites at tensor stride {list(fine[0])}; name its output sites, as in layer(x, tensor)"
            )
        sites = self[coarse].sites

        def find() -> bool:
            floors = self[fine].sites if coarse[0] == fine[0] else lookups.cells(self[fine].sites, coarse[0])
            return _holds(floors, sites)

        return sites.derived(("comes from", fine), find)

    def pruned(self, name: Name, rows: Tensor) -> Name:
        source = self[name]
        out = self._free(name[0], "pruned")
        kept = source._replace(sites=Sites(source.sites.array.index_select(0, rows), ()))
        return self._add(out, kept, self._lineages[name].branch(out[1]))

    def union(self, names: list[Name]) -> tuple[Name, list[Tensor]]:
        """The new set, and for each of the others the rows that its sites have in it."""
        sets = [self[name] for name in names]
        sites = lookups.cells(Indices(torch.cat([each.sites.array for each in sets])), self._ones)
        roots = list(dict.fromkeys(each.root for each in sets))
        root = roots[0] if len(roots) == 1 else Indices(torch.cat([each.array for each in roots]))
        spacing = tuple(math.gcd(*steps) for steps in zip(*(each.spacing for each in sets), strict=True))
        out = self.fresh(tuple(map(min, zip(*(name[0] for name in names), strict=True))), "merge")
        self._add(out, SiteSet(sites, spacing, root), self._lineage_of_union(names, sites, out[1]))
        return out, [lookups.rows_of(sites, each.sites) for each in sets]

    def _lineage_of_union(self, names: list[Name], sites: Sites, label: str) -> Lineage:
        """A client's tensor that adds no site to another is taken for a rebuilt part of it, and not for a new cloud."""
        lineage = merged([self._lineages[name] for name in names], label)
        if not lineage.is_landing or self._given.isdisjoint(names):
            return lineage
        if not lookups.can_read():
            return Lineage.of_cloud(label)._replace(is_landing=False)
        whole = [name for name in self.sets if name in names and self.size(name) == len(sites.array)]
        return self._lineages[whole[0]].branch(label) if whole else lineage

    def origin(self, root: Indices) -> Name:
        """A site at the origin for each sample, in ascending order. Equal batches share theirs."""
        if root not in self._origins:
            sites = lookups.cells(lookups.batch_only(root.array), self._ones)
            known = self._origins.values()
            alike = (
                name for name in known if not lookups.is_recorded() and _equal(self[name].sites.array, sites.array)
            )
            if (name := next(alike, None)) is None:
                name = self._free((0,) * self.dimension, "")
                self._add(name, SiteSet(sites, self._ones, root), Lineage.of_cloud(name[1]))
            self._origins[root] = name
        return self._origins[root]

    def samples(self, sites: Indices, pooled: Name) -> Tensor:
        """For each site, its sample's row in a globally pooled set, or -1."""
        return sites.derived(("samples", pooled), lambda: _lasting_rows(self[pooled].sites, sites))

    def has_cells(self, name: Name) -> bool:
        """Whether a set's sites are all multiples of its tensor stride, so that their cells do not overlap."""
        return min(name[0]) > 0 and not any(step % side for step, side in zip(self[name].spacing, name[0], strict=True))

    def cells_of(self, fine: Name, coarse: Name) -> Tensor:
        """For each site of one set, the row of the other's site that it is floored to, or -1."""
        sites = self[fine].sites

        def find() -> Tensor:
            with lookups.lasting():
                floors = lookups.floored("coordinates", sites.array, coarse[0])
                return lookups.rows_of(self[coarse].sites, Indices(floors))

        return sites.derived(("cells", coarse), find)

    def rulebook(self, name: Name, out: Name, window: KernelGenerator, transposed: bool, pools: bool) -> Rulebook:
        """Taps are as far apart as the finer side's sites. Pooling whose kernel is its stride takes the floor cell."""
        fine, coarse = (out, name) if transposed else (name, out)
        if pools and window.kernel_size == window.kernel_stride and min(coarse[0]) > 0:
            offsets = cell_offsets(coarse[0], self[fine].spacing, backwards=transposed)
        else:
            offsets = window.offsets(fine[0], backwards=transposed)
        sites = self[name].sites
        return sites.onto(sites if out == name else self[out].sites, offsets, lookups.look_up)


def _strays(coords: Tensor, stride: Shape) -> bool:
    return bool((coords % coords.new_tensor((1, *stride))).any())


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)


def _holds(sites: Sites, others: Sites) -> bool:
    return sites.array.device == others.array.device and bool((lookups.rows_of(sites, others) >= 0).all())


def _same_sites(first: Sites, second: Sites) -> bool:
    """In any order."""
    return len(first.array) == len(second.array) and _holds(first, second)


def _lasting_rows(pooled: Sites, sites: Indices) -> Tensor:
    with lookups.lasting():
        return lookups.rows_of(pooled, lookups.batch_only(sites.array))


def scaled(stride: Shape, factors: Shape, transposed: bool = False) -> Shape:
    """The tensor stride of a layer's output."""
    if min(stride) == 0 and max(factors) > 1:
        raise ValueError("a globally pooled tensor, whose tensor stride is 0, takes no strided layer")
    if not transposed:
        return tuple(map(operator.mul, stride, factors))
    if any(t % s for t, s in zip(stride, factors, strict=True)):
        raise ValueError(
            f"a transposed layer's stride {list(factors)} does not divide its input's tensor stride {list(stride)}; "
            "build the input with a larger tensor_stride, and its coordinates scaled to match"
        )
    return tuple(t // s for t, s in zip(stride, factors, strict=True))
