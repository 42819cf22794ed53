"""A spinning LiDAR in a random street. Every array of rays is [azimuths, beams].

A ray is followed by its horizontal distance d: it is at (d cos(azimuth), d sin(azimuth), d * rise).
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.simulation.street import REACH, Solid, Street


class Scan(NamedTuple):
    """A simulated LiDAR scan, with a ground label for each point.

    Attributes:
        points: [n, 4], float32: x forward, y left and z up from the sensor, in metres, and reflectance in 0..1.
        ground: [n], bool: whether the point is on the road, a kerb, the pavement or terrain.

    >>> from oddconv.io import simulate_scan
    >>> points, ground = simulate_scan(beams=8, azimuths=64)
    >>> bool(points[ground, 2].mean() < 0)  # the ground is below the sensor
    True
    """

    points: Array  # [n, 4], float32: x forward, y left, z up from the sensor, in metres; reflectance in 0..1
    ground: Array  # [n], bool: road, kerb, pavement or terrain


def simulate_scan(
    seed: int = 0,
    *,
    beams: int = 64,
    azimuths: int = 2048,
    elevation: tuple[float, float] = (-24.0, 2.5),
    sensor_height: float = 1.73,
) -> Scan:
    """One turn of a LiDAR in the street that `seed` picks. The defaults resemble KITTI's sensor.

    `elevation` gives the angles of the lowest and the highest beam, in degrees.

    It casts `beams` rays at each of `azimuths` directions, from `sensor_height` metres above the ground. The result has
    a point (x, y, z, reflectance) and a ground label for each ray that came back.

    >>> from oddconv.io import simulate_scan
    >>> scan = simulate_scan(seed=0, beams=8, azimuths=64)
    >>> scan.points.shape == (len(scan.ground), 4)
    True
    """
    if min(beams, azimuths) < 1 or not sensor_height > 0 or not -90 < elevation[0] <= elevation[1] < 90:
        raise ValueError(
            "beams, azimuths and sensor_height must be positive, and elevation a rising pair within 90 degrees; "
            f"got {beams}, {azimuths}, {sensor_height} and {elevation}"
        )
    rng = np.random.default_rng(seed)
    street = Street(rng)
    azimuth = np.linspace(-np.pi, np.pi, azimuths, endpoint=False)
    rise = np.tan(np.radians(np.linspace(*elevation, beams)))
    to_ground = _meet_ground(street, azimuth, rise, sensor_height)
    distance = to_ground.copy()
    reflectance = np.full(distance.shape, 0.25)
    for solid in street.solids():
        facing = _facing(solid, azimuth)
        to_solid = _meet_solid(solid, azimuth[facing], rise, sensor_height, rng)
        reflectance[facing] = np.where(to_solid < distance[facing], rng.uniform(0.05, 0.7), reflectance[facing])
        distance[facing] = np.minimum(distance[facing], to_solid)

    ground = distance == to_ground
    lost = 0.02 + ground * 0.6 * (distance / REACH) ** 2  # grazing rays come back less often
    beam, column = np.nonzero(((distance < REACH) & (rng.random(distance.shape) > lost)).T)
    ground = ground[column, beam]
    d = distance[column, beam] + rng.normal(0, 0.012, len(beam)) + rng.normal(0, 0.015, beams)[beam]
    x = d * np.cos(azimuth[column])
    y = d * np.sin(azimuth[column])
    z = d * rise[beam]
    grass = ground & (street.off_road(x, y) > 2)
    z += grass * rng.exponential(rng.uniform(0, 0.04), len(z))
    shade = np.clip(reflectance[column, beam] + rng.normal(0, 0.05, len(z)), 0, 1)
    return Scan(np.stack([x, y, z, shade], 1).astype(np.float32), ground)


def _meet_ground(street: Street, azimuth: Array, rise: Array, sensor_height: float) -> Array:
    """Each ray's horizontal distance to the ground, or infinity, found by marching outwards along each azimuth."""
    steps = np.geomspace(0.2, REACH, 400)
    height = street.height(np.outer(np.cos(azimuth), steps), np.outer(np.sin(azimuth), steps))
    appears = (height - sensor_height) / steps
    after = np.stack([np.searchsorted(horizon, rise) for horizon in np.maximum.accumulate(appears, 1)])
    step = np.clip(after, 1, len(steps) - 1)
    low = np.take_along_axis(appears, step - 1, 1)
    high = np.take_along_axis(appears, step, 1)
    share = (rise - low) / np.maximum(high - low, 1e-12)
    return np.where(after == step, steps[step - 1] + share * np.diff(steps)[step - 1], np.inf)


def _facing(solid: Solid, azimuth: Array) -> Array:
    """The indices of the azimuths that pass through the solid's bounding circle."""
    x, y, _ = solid.centre
    radius = np.hypot(*solid.size[:2]) / 2
    along = x * np.cos(azimuth) + y * np.sin(azimuth)
    return np.flatnonzero((along > -radius) & (x * x + y * y - along**2 < radius**2))


def _meet_solid(solid: Solid, azimuth: Array, rise: Array, sensor_height: float, rng: np.random.Generator) -> Array:
    """Each ray's distance to a solid, or infinity.

    In its own frame a solid is an intersection of unit balls, each in some of the axes: a box has three
    of one axis, a cylinder one of two axes and one of the third, an ellipsoid one of all three.
    """
    half = np.array(solid.size) / 2
    x, y, z = solid.centre
    cos = np.cos(solid.yaw)
    sin = np.sin(solid.yaw)
    turned = azimuth[:, None] - solid.yaw
    start = np.array([-x * cos - y * sin, x * sin - y * cos, sensor_height - z]) / half
    way = [np.cos(turned) / half[0], np.sin(turned) / half[1], rise / half[2]]
    enter = np.zeros((len(azimuth), len(rise)))
    leave = np.array(np.inf)
    for axes in {"box": [[0], [1], [2]], "cylinder": [[0, 1], [2]], "ellipsoid": [[0, 1, 2]]}[solid.form]:
        a = sum(way[axis] ** 2 for axis in axes) + 1e-18
        b = sum(way[axis] * start[axis] for axis in axes)
        root = np.sqrt(np.maximum(b * b - a * ((start[axes] ** 2).sum() - 1), 0))
        enter = np.maximum(enter, (-b - root) / a)
        leave = np.minimum(leave, (root - b) / a)
    stop = enter + rng.exponential(solid.depth, enter.shape)
    return np.where((enter > 0) & (stop < leave), stop, np.inf)
