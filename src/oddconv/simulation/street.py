"""A random street for the LiDAR simulator: a height field, and solids that stand on it.

The road runs along x, and the sensor's vehicle stands at the origin, where the ground's height is 0.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from oddconv.base.checks import Array

Form: TypeAlias = Literal["box", "cylinder", "ellipsoid"]
Triple: TypeAlias = tuple[float, float, float]

REACH = 80.0  # metres


class Solid(NamedTuple):
    """An object in the street. `size` is its full extent on each axis, in metres, before it is turned by `yaw`."""

    form: Form
    centre: Triple
    size: Triple
    yaw: float = 0.0
    depth: float = 0.0  # how far a ray gets into it on average: foliage lets some through


class Street:
    """A street drawn at random from `rng`: a road with kerbs, pavements and a side road, on rolling ground."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._kerbs = rng.uniform(2.5, 9.0, 2)  # distances from the origin: right, left
        self._pavements = rng.uniform(1.5, 5.0, 2)
        self._kerb_height = rng.uniform(0.05, 0.2)
        self._banks = rng.normal(0, 0.1, 2)  # the rise of the land beyond each pavement
        self._slope = rng.normal(0, (0.035, 0.015))
        self._waves = [
            (rng.normal(0, 1 / length, 2), rng.uniform(0, 2 * np.pi), rng.uniform(0, 0.025) * length)
            for length in (30, 15, 6, 3)
        ]
        self._crossing = rng.uniform(-60, 60), rng.uniform(3, 10)  # a side road's middle and half width

    def off_road(self, x: Array, y: Array) -> Array:
        """The distance from the nearest kerb, negative on the road."""
        beside = np.maximum(-y - self._kerbs[0], y - self._kerbs[1])
        return np.asarray(np.minimum(beside, np.abs(x - self._crossing[0]) - self._crossing[1]))

    def height(self, x: Array, y: Array) -> Array:
        """The ground's height: a tilted, rolling plane with kerbs and banks."""
        z = self._slope[0] * x + self._slope[1] * y
        for (kx, ky), phase, amplitude in self._waves:
            z = z + amplitude * (np.sin(kx * x + ky * y + phase) - np.sin(phase))
        away = self.off_road(x, y)
        side = (y > 0).astype(int)
        bank = self._banks[side] * np.clip(away - self._pavements[side], 0, 12)
        return np.asarray(z + self._kerb_height * (away > 0) + bank)

    def solids(self) -> Iterator[Solid]:
        """Yield the street's vehicles, poles, people, walls, buildings and plants."""
        rng = self._rng
        for side, kerb, pavement in zip((-1, 1), self._kerbs, self._pavements, strict=True):
            edge = kerb + pavement
            for x in self._along(rng.uniform(6, 25)):
                yield from self._vehicle(x, side * (kerb - 1), rng.normal(0, 0.05))
            for x in self._along(rng.uniform(8, 30)):
                width = rng.uniform(0.08, 0.3)
                yield self._standing("cylinder", x, side * (kerb + 0.5), (width, width, rng.uniform(1, 8)))
            for x in self._along(rng.uniform(10, 40)):  # people
                yield self._standing("cylinder", x, side * rng.uniform(2, edge), (0.4, 0.55, rng.uniform(1.2, 1.9)))
            for x in self._along(rng.uniform(8, 40)):  # walls, fences and hedges
                size = rng.uniform(3, 16), rng.uniform(0.15, 1), rng.uniform(0.6, 2.5)
                yield self._standing("box", x, side * edge, size, depth=rng.choice([0, 0, 0.15, 0.5]))
            setback = rng.uniform(0, 18)
            for x in self._along(rng.uniform(12, 35)):  # buildings
                size = rng.uniform(8, 24), rng.uniform(8, 16), rng.uniform(3, 15)
                if abs(x - self._crossing[0]) > size[0] / 2 + self._crossing[1]:
                    y = side * (edge + setback + rng.uniform(0, 4) + size[1] / 2)
                    yield self._standing("box", x, y, size, rng.normal(0, 0.05))
            for x in self._along(rng.uniform(2, 10)):
                yield from self._plant(x, side * (edge + rng.exponential(10)))
        for x in self._along(rng.uniform(8, 30)):  # traffic, and cars in yards
            y = rng.normal(0, 12)
            if abs(x) > 8 or abs(y) > 8:
                yield from self._vehicle(x, y, rng.uniform(0, np.pi))

    def _along(self, spacing: float) -> Array:
        """Places along the road, outside the side road."""
        x = np.arange(-REACH, REACH, spacing)
        x = x + self._rng.uniform(0, spacing) + self._rng.uniform(0, 0.3 * spacing, len(x))
        return np.asarray(x[np.abs(x - self._crossing[0]) > self._crossing[1]])

    def _standing(
        self, form: Form, x: float, y: float, size: Triple, yaw: float = 0, *, above: float = 0, depth: float = 0
    ) -> Solid:
        """A solid `above` the ground. One that rests on it reaches below, so that a slope opens no gap."""
        ground = float(self.height(np.array(x), np.array(y)))
        bottom = ground + (above or -1)
        top = ground + above + size[2]
        return Solid(form, (x, y, (bottom + top) / 2), (size[0], size[1], top - bottom), yaw, depth)

    def _vehicle(self, x: float, y: float, yaw: float) -> Iterator[Solid]:
        rng = self._rng
        lorry = rng.random() < 0.15 and np.hypot(x, y) > 7
        low, high = ((5.5, 2.1, 1.8), (11, 2.5, 3.2)) if lorry else ((3.6, 1.6, 0.55), (5, 1.9, 0.9))
        length, width, body = rng.uniform(low, high)
        clearance = rng.uniform(0.18, 0.5 if lorry else 0.3)
        yield self._standing("box", x, y, (length, width, body), yaw, above=clearance)
        if not lorry:
            cabin = 0.6 * length, 0.9 * width, rng.uniform(0.45, 0.8)
            yield self._standing("box", x, y, cabin, yaw, above=clearance + body, depth=rng.choice([0, 0.6]))
        for axle in (-0.3 * length, 0.3 * length):
            yield self._standing("box", x + axle * np.cos(yaw), y + axle * np.sin(yaw), (0.5, width, 0.5), yaw)

    def _plant(self, x: float, y: float) -> Iterator[Solid]:
        rng = self._rng
        if rng.random() < 0.5:
            width, length, height = rng.uniform((0.8, 0.8, 0.6), (3.5, 3.5, 2.5))
            yield self._standing("ellipsoid", x, y, (width, length, height), depth=rng.uniform(0.05, 0.4))
        else:
            girth, trunk, crown = rng.uniform((0.15, 1.5, 2.5), (0.6, 4, 8))
            yield self._standing("cylinder", x, y, (girth, girth, trunk + 1))
            yield self._standing("ellipsoid", x, y, (crown, crown, crown), above=trunk, depth=rng.uniform(0.3, 1.5))
