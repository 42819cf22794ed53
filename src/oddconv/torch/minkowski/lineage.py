"""Which sets of sites come from which, so that a layer never lands on those of an unrelated tensor.

MinkowskiEngine finds a layer's output by tensor stride and label alone. That is right for one cloud that is pruned at
most once. Here each cloud that a client inserts finds the sets that it would find in a manager of its own.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from oddconv.base.checks import Shape
from oddconv.torch.minkowski.keys import Name


class Home:
    """For each tensor stride, the set that transposed layers land on."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.sets: dict[Shape, Name] = {}


class Lineage(NamedTuple):
    """What a set shares with all that strided layers make of it."""

    label: str  # the one that they take if it is free
    floors: dict[Shape, Name]  # those sets, by tensor stride
    homes: tuple[Home, ...]  # of its ancestors, oldest first, and last its own
    clouds: tuple[Home, ...]  # of the client's coordinates that it comes from: several, after a union
    is_landing: bool  # whether transposed layers land on these sets. On pruned ones they do not.

    @staticmethod
    def of_cloud(label: str) -> "Lineage":
        home = Home(label)
        return Lineage(label, {}, (home,), (home,), is_landing=True)

    def branch(self, label: str) -> "Lineage":
        """For a set that is made from this one. What is later generated from it is hidden from its siblings."""
        return Lineage(label, {}, (*self.homes, Home(self.homes[0].label)), self.clouds, is_landing=False)

    def reaching(self, name: Name) -> "Lineage":
        """For a set that a layer makes from this one: a landing, if it is the first at its tensor stride."""
        if self.landing(name[0]) is not None:
            return self.branch(name[1])
        return Lineage(name[1], {}, self.homes, self.clouds, is_landing=True)

    def add(self, name: Name) -> None:
        self.floors[name[0]] = name
        if self.is_landing:
            self.homes[-1].sets.setdefault(name[0], name)

    def landing(self, stride: Shape) -> Name | None:
        for home in self.homes:
            if stride in home.sets:
                return home.sets[stride]
        return None


def merged(lineages: Sequence[Lineage], label: str) -> Lineage:
    """For a union. One that brings clouds together is the first set of a larger cloud."""
    clouds = _distinct(cloud for each in lineages for cloud in each.clouds)
    whole = [each for each in lineages if len(each.clouds) == len(clouds)]
    if not whole:
        return Lineage.of_cloud(label)._replace(clouds=clouds)
    homes = _distinct(home for each in whole for home in each.homes)
    return whole[0]._replace(homes=homes).branch(label)


def _distinct(homes: Iterable[Home]) -> tuple[Home, ...]:
    return tuple(dict.fromkeys(homes))
