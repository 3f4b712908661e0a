"""Generated landforms. The surveys are nearly all flat, so slopes, cliffs and earthworks must be made up."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from surveys import BUILDING, OTHER, SINGLE_RETURN, Scene


def spread(rng: Generator, low: float, high: float) -> float:
    """A number whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def waves(rng: Generator, scene: Scene, wavelength: float, count: int = 5) -> np.ndarray:
    """A smooth random field at the points, with a deviation of about one."""
    field = np.zeros(len(scene), np.float32)
    for _ in range(count):
        along_x, along_y = (rng.normal(size=2) * 4.5 / wavelength).tolist()
        field += np.sin(along_x * scene.x + along_y * scene.y + rng.uniform(0, 7))
    return field * (2 / count) ** 0.5


def turned(rng: Generator, scene: Scene, side: float) -> tuple[np.ndarray, np.ndarray]:
    """The points' coordinates about a random origin and direction."""
    x, y, angle = scene.x - rng.uniform(0, side), scene.y - rng.uniform(0, side), rng.uniform(0, 7)
    return float(np.cos(angle)) * x + float(np.sin(angle)) * y, float(np.cos(angle)) * y - float(np.sin(angle)) * x


def add_hills(rng: Generator, scene: Scene, side: float, steepness: float) -> None:
    """A slope, with hills, ridges, gullies and rough ground of about that gradient."""
    scene.terrain += steepness * rng.uniform(0, 1.1) * turned(rng, scene, side)[0]
    for wavelength in (spread(rng, 90, 400), spread(rng, 30, 90), spread(rng, 10, 30), spread(rng, 3, 10)):
        field = waves(rng, scene, wavelength)
        if rng.random() < 0.3:
            field = np.abs(field) * float(rng.choice([-1.2, 1.2]))
        scene.terrain += field * (steepness * wavelength / 6 * rng.uniform(0, 1) ** (1 if wavelength > 30 else 2))


def add_breaks(rng: Generator, scene: Scene, side: float, count: int, districts: int = 0) -> None:
    """Cliffs, terraces, quarries and earthworks. A building is lifted whole, since none is cut by a cliff."""
    lift = np.zeros(len(scene), np.float32)
    landforms = (_cliff, _terraces, _quarry, _earthwork, _earthwork, _platform, _platform, _bridge, _bridge)
    for _ in range(count):
        lift += landforms[rng.integers(len(landforms))](rng, scene, side)
    for _ in range(districts):
        lift += _district(rng, scene, side)
    scene.terrain += lift
    built = np.flatnonzero(scene.kinds == BUILDING)
    if len(built):
        cell = (scene.x[built] / 2.5).astype(int), (scene.y[built] / 2.5).astype(int)
        footprints = np.zeros((cell[0].max() + 1, cell[1].max() + 1), bool)
        footprints[cell] = True
        building = ndimage.label(footprints, np.ones((3, 3)))[0][cell]
        highest = np.full(building.max() + 1, -np.inf, np.float32)
        np.maximum.at(highest, building, lift[built])
        scene.height[built] += highest[building] - lift[built]


def _ramp(distance: np.ndarray, width: float) -> np.ndarray:
    return (distance / width).clip(0, 1)


def _ragged(rng: Generator, scene: Scene) -> np.ndarray:
    """Metres by which an edge strays from its course."""
    return waves(rng, scene, 110, 3) * rng.uniform(0, 16) + waves(rng, scene, 22, 3) * rng.uniform(0, 2.2)


def _cliff(rng: Generator, scene: Scene, side: float) -> np.ndarray:
    height = spread(rng, 1.5, 30)
    face = _ramp(turned(rng, scene, side)[0] + _ragged(rng, scene), height / spread(rng, 0.8, 12))
    return face * height * (1 + rng.uniform(0, 0.6) * waves(rng, scene, 150, 3)).clip(min=0)


def _terraces(rng: Generator, scene: Scene, side: float) -> np.ndarray:
    width = spread(rng, 5, 40)
    steps = ((turned(rng, scene, side)[0] + _ragged(rng, scene)) / width).clip(0, rng.integers(2, 14))
    return (np.floor(steps) + _ramp(steps - np.floor(steps), spread(rng, 0.03, 0.4))) * width * spread(rng, 0.08, 0.5)


def _quarry(rng: Generator, scene: Scene, side: float) -> np.ndarray:
    """A pit with benches, or now and then a heap."""
    u, v = turned(rng, scene, side)
    inside = spread(rng, 15, 110) - np.hypot(u, v * rng.uniform(0.5, 1)) + _ragged(rng, scene)
    bench, depth = spread(rng, 7, 35), spread(rng, 2.5, 18)
    steps = (inside / bench).clip(0, rng.integers(1, 5))
    is_heap = rng.random() < 0.25
    face = depth / (rng.uniform(0.5, 1.2) if is_heap else spread(rng, 1, 10))
    return (np.floor(steps) + _ramp(steps - np.floor(steps), min(1, face / bench))) * (depth if is_heap else -depth)


def _earthwork(rng: Generator, scene: Scene, side: float) -> np.ndarray:
    """An embankment, a cutting or a ditch."""
    u, v = turned(rng, scene, side)
    u = np.abs(u + v * v * rng.normal(0, 0.001))
    half, height, is_raised = spread(rng, 1, 14), spread(rng, 0.8, 9), rng.random() < 0.55
    gradient = rng.uniform(0.4, 1.2) if rng.random() < (0.85 if is_raised else 0.6) else 8
    profile = height * (1 - _ramp(u - half, height / gradient))
    if rng.random() < 0.3:
        profile *= _ramp(v + 60, spread(rng, 40, 150))
    return profile if is_raised else -profile


def _bridge(rng: Generator, scene: Scene, side: float) -> np.ndarray:
    """A road that crosses a cutting or a river, a gap in its own embankment, or some of both."""
    u, v = turned(rng, scene, side)
    across, along = np.abs(u + v * v * rng.normal(0, 0.001)), np.abs(v + u * rng.normal(0, 0.4))
    half, span, height = spread(rng, 1.5, 13), spread(rng, 4, 45), spread(rng, 3, 13)
    slope = height / (rng.uniform(0.4, 1.2) if rng.random() < 0.7 else 8)
    raised = float(rng.choice([0, height, height * rng.random()]))
    bank = raised * (1 - _ramp(across - half, raised / rng.uniform(0.4, 1) + 0.01))
    bank *= 1 - _ramp(along - span - slope, spread(rng, 60, 300))
    gap = 1 - _ramp(along - span, slope)
    # Slanting pulses reach the ground under the deck's edges.
    on = np.flatnonzero((across < half - rng.uniform(0, 1) * rng.random(len(u), np.float32)) & (gap * height > 0.4))
    railing = (across[on] > half - 0.5) * rng.random(len(on)) * rng.uniform(0, 1.3)
    scene.height[on], scene.kinds[on], scene.returns[on] = gap[on] * height + railing, OTHER, SINGLE_RETURN
    return bank * (1 - gap) - (height - raised) * gap


def _district(rng: Generator, scene: Scene, side: float) -> np.ndarray:
    """A part of a town on another level, behind one or two straight retaining walls."""
    u, v = turned(rng, scene, side)
    inside = u if rng.random() < 0.5 else np.minimum(u, v)
    height = spread(rng, 1.2, 9) * (1 + (v * rng.normal(0, 0.006)).clip(-1, 0.5))
    return _ramp(inside, spread(rng, 0.2, 3)) * height * float(rng.choice([-1, 1, 1]))


def _platform(rng: Generator, scene: Scene, side: float) -> np.ndarray:
    """A sunken yard behind walls, or a raised one that meets the ground on one side."""
    u, v = turned(rng, scene, side)
    length, width = spread(rng, 10, 60), spread(rng, 5, 40)
    inside = _ramp(np.minimum(length - np.abs(u), width - np.abs(v)), spread(rng, 0.3, 4))
    if rng.random() < 0.5:
        return inside * -spread(rng, 1, 7)
    return inside * _ramp(u + length, length * rng.uniform(0.8, 2)) * min(spread(rng, 1, 7), length / 4)
