"""Training scenes: a real survey, thinned, mirrored and put on generated relief; or a wholly generated place."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.random import Generator
from objects import add_buildings, add_plants, add_rows, add_thicket, add_vehicles, with_outliers
from relief import add_breaks, add_hills, spread, turned, waves
from surveys import GROUND, NOISE, SINGLE_RETURN, Scene, Survey

# How often a survey is drawn, against 1 for the others: by how much different ground it shows.
_SHARES = {
    "fr_sparse_town": 9,
    "fr_sparse_village": 3,
    "fr_sparse_farms": 2,
    "fr_campus": 4,
    "fr_bridge": 2,
    "ca_forest_valley": 3,
    "us_forest": 2,
    "fr_corsica": 2,
    "nl_causeway": 0.5,
    "meadow": 0.5,
}


def choose_survey(rng: Generator, surveys: list[Survey], density: float, favour_towns: bool = False) -> Survey:
    """One that is dense enough, or nearly so."""
    shares = np.array([_SHARES.get(survey.name, 1) * (4 * survey.density > min(density, 20)) for survey in surveys])
    if favour_towns:  # They alone tell houses, gardens and cars apart at full density.
        shares = shares * [2.5 if survey.name.startswith("town") else 1 for survey in surveys]
    return surveys[rng.choice(len(surveys), p=shares / shares.sum())]


def real_scene(rng: Generator, survey: Survey, side: float, density: float, change: float = 1) -> Scene:
    """A square of the survey. `change` scales the chance of each generated addition."""
    scene = _window(rng, survey, side, density)
    if len(scene) < 100:
        return generated_scene(rng, side, density)
    scene.height *= np.where(scene.kinds & GROUND, 1, spread(rng, 0.75, 1.5)).astype(np.float32)
    if rng.random() < 0.6 * change:
        add_hills(rng, scene, side, spread(rng, 0.04, 0.6))
    if rng.random() < 0.55 * change:
        add_breaks(rng, scene, side, int(rng.integers(1, 2 + int(side // 60))))
    if rng.random() < 0.35 * change:
        scene = scene.take(np.argsort(scene.x))
        add_buildings(rng, scene, side, int(side**2 / spread(rng, 1500, 20000)), rng.integers(3))
    if rng.random() < 0.08 * change:
        add_thicket(rng, scene, density)
    return _as_surveyed(rng, scene, side, density, change)


def generated_scene(rng: Generator, side: float, density: float) -> Scene:
    scene = _level_ground(rng, side, density)
    is_town = rng.random() < 0.6
    add_hills(rng, scene, side, spread(rng, 0.02, 0.55) if is_town else spread(rng, 0.08, 0.9))
    if rng.random() < 0.12:
        scene.terrain *= 0.02
    add_breaks(rng, scene, side, int(rng.integers(0 if is_town else 1, 3 + int(side // 50))))
    if is_town:
        add_vehicles(rng, scene)
        if rng.random() < 0.3:
            add_rows(rng, scene, side)
        add_buildings(rng, scene, side, int(side**2 / spread(rng, 350, 5000)), rng.choice([0, 0, 1, 2, 4]))
    for tallest in (spread(rng, 0.8, 4), spread(rng, 5, 15), spread(rng, 12, 40)):
        if rng.random() < 0.6:
            add_plants(rng, scene, tallest, rng.uniform(-0.2, 0.4 if is_town else 1.1))
    if rng.random() < 0.25:
        add_thicket(rng, scene, density)
    scene.returns[:] = SINGLE_RETURN
    return _as_surveyed(rng, scene, side, density, 1)


def open_land(rng: Generator, side: float, density: float) -> Scene:
    """Bare fields, perhaps with a hall: both are wide and smooth, and only walls tell them apart."""
    scene = _level_ground(rng, side, density)
    add_hills(rng, scene, side, spread(rng, 0.005, 0.15))
    if rng.random() < 0.4:
        add_breaks(rng, scene, side, 1)
    add_buildings(rng, scene, side, int(rng.integers(6)), rng.choice([0, 0, 1, 2]))
    return _as_surveyed(rng, scene, side, density, 0.5)


def stepped_town(rng: Generator, survey: Survey, side: float, density: float) -> Scene:
    """Raised ground beside halls, which look alike but for what stands on them."""
    scene = _window(rng, survey, side, density)
    if len(scene) < 100:
        return generated_scene(rng, side, density)
    scene = scene.take(np.argsort(scene.x))
    if rng.random() < 0.7:
        add_hills(rng, scene, side, spread(rng, 0.02, 0.5))
    add_breaks(rng, scene, side, int(rng.integers(3)), districts=int(rng.integers(1, 2 + int(side // 50))))
    for _ in range(rng.integers(3)):
        add_rows(rng, scene, side)
    add_buildings(rng, scene, side, int(side**2 / spread(rng, 700, 10000)), rng.choice([0, 1, 1, 2, 3]), clear=True)
    if rng.random() < 0.35:  # a strip that was not flown
        flown = np.abs(turned(rng, scene, side)[0]) > rng.uniform(0.03, 0.15) * side
        scene = scene.take(flown)
    return _as_surveyed(rng, scene, side, density, 1)


def _level_ground(rng: Generator, side: float, density: float) -> Scene:
    x, y = _pulses(rng, side, density)
    zeros = np.zeros(len(x), np.float32)
    return Scene(x, y, zeros, zeros.copy(), np.full(len(x), GROUND), np.full(len(x), SINGLE_RETURN))


def _pulses(rng: Generator, side: float, density: float) -> tuple[np.ndarray, np.ndarray]:
    """Places sorted by x: at random, or on scan lines."""
    if rng.random() < 0.4:
        x, y = rng.random((2, int(density * side**2)), np.float32) * side
        return np.sort(x), y
    aspect, angle = spread(rng, 1, 2), rng.uniform(0, 7) * (rng.random() < 0.7)
    axes = (
        np.arange(-0.71 * side, 0.71 * side, step / density**0.5, dtype=np.float32) for step in (aspect, 1 / aspect)
    )
    u, v = (axis.ravel() for axis in np.meshgrid(*axes))
    x, y = _rotated(u, v + rng.random(len(v), np.float32) * (rng.random() / density**0.5), angle, side)
    rows = np.flatnonzero((np.minimum(x, y) >= 0) & (np.maximum(x, y) < side))
    rows = rows[np.argsort(x[rows])]
    return x[rows], y[rows]


def _rotated(u: np.ndarray, v: np.ndarray, angle: float, side: float) -> tuple[np.ndarray, np.ndarray]:
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    return cos * u - sin * v + side / 2, sin * u + cos * v + side / 2


def _window(rng: Generator, survey: Survey, side: float, density: float) -> Scene:
    """A turned square, filled by mirroring the survey at its borders. Shrinking makes a sparse survey denser."""
    scale = max(0.6, min(spread(rng, 0.8, 1.35), (survey.density / density) ** 0.5))
    points = survey.points.take(slice(int(len(survey.points) * density * scale**2 / survey.density)))
    angle, reach, parts = rng.uniform(0, 7), 0.71 * side / scale, []
    copies = []
    for coordinates, size in zip((points.x, points.y), map(float, survey.size), strict=True):
        centre = rng.uniform(0, 2 * size)
        numbers = range(int((centre - reach) // size), int((centre + reach) // size) + 1)
        copies.append([((size - coordinates if k % 2 else coordinates) + (k * size - centre)) * scale for k in numbers])
    for u, v in itertools.product(*copies):
        x, y = _rotated(u, v, angle, side)
        rows = np.flatnonzero((np.minimum(x, y) >= 0) & (np.maximum(x, y) < side))
        parts.append(points.take(rows))
        parts[-1].x, parts[-1].y = x[rows], y[rows]
    scene = Scene.join(parts)
    scene.terrain *= scale
    scene.height *= scale**0.5
    return scene


def _as_surveyed(rng: Generator, scene: Scene, side: float, density: float, change: float) -> Scene:
    """Adds what differs between surveys: gaps, borders, uneven density, a camera's view, error and outliers."""
    kept = np.ones(len(scene), bool)
    if rng.random() < 0.25 * change:
        kept &= waves(rng, scene, spread(rng, 25, 150)) < rng.uniform(0.7, 1.8)
    if rng.random() < 0.25 * change:
        u, v = turned(rng, scene, side)
        kept &= (u < 20) | (v < rng.uniform(-100, 20))
    if rng.random() < 0.4 * change:
        kept &= (scene.x < side - rng.uniform(0, 16)) & (scene.y < side - rng.uniform(0, 16))
    if rng.random() < 0.25 * change:
        kept &= (turned(rng, scene, side)[0] < 0) | (rng.random(len(scene)) < rng.uniform(0.3, 0.7))
    if density > 3 and rng.random() < 0.2 * change:  # Photogrammetry sees only the top.
        cell = (scene.x * 1.5).astype(np.int64) * int(1.5 * side + 2) + (scene.y * 1.5).astype(np.int64)
        top = np.full(cell.max() + 1, -np.inf, np.float32)
        np.maximum.at(top, cell, np.where(scene.kinds == NOISE, -np.inf, scene.height))
        kept &= scene.height > top[cell] - 0.6
        scene.returns[:] = SINGLE_RETURN
    if kept.sum() > max(100, len(scene) / 8):
        scene = scene.take(kept)
    if density < 2 and rng.random() < 0.12 * change:  # Some sensors record a first and a last return of every pulse.
        scene = Scene.join([scene, scene.take(rng.random(len(scene)) < rng.random())])
    if rng.random() < 0.7 * change:
        scene.terrain += rng.standard_normal(len(scene), np.float32) * spread(rng, 0.01, 0.13 if density < 3 else 0.05)
    if density > 1.5 and rng.random() < 0.2 * change:  # two strips that do not quite fit
        scene.terrain += (rng.random(len(scene), np.float32) < 0.5) * np.float32(spread(rng, 0.03, 0.18))
    return with_outliers(rng, scene, density) if rng.random() < 0.55 * change else scene
