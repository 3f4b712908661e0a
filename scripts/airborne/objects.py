"""Generated things on and under the ground. Each takes over the points that fall on it."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator
from relief import spread, turned, waves
from surveys import BUILDING, GROUND, NOISE, OTHER, SINGLE_RETURN, VEGETATION, Scene


def add_buildings(rng: Generator, scene: Scene, side: float, houses: int, halls: int, clear: bool = False) -> None:
    """The scene's points must be sorted by x. With `clear`, no tree or house is left to stand out of a hall's roof."""
    street = rng.uniform(0, 7)
    for index in range(houses + halls):
        is_hall = index >= houses
        length = spread(rng, 15, 90) if is_hall else spread(rng, 2.5, 18)
        width = length * rng.uniform(0.35, 1) if is_hall else min(length, rng.uniform(2.5, 8))
        eaves = spread(rng, 3.5, 22) if is_hall else spread(rng, 2.3, 4 * width)
        angle = street + rng.integers(2) * np.pi / 2 if rng.random() < 0.7 else rng.uniform(0, 7)
        centre = rng.uniform(0, side, 2)
        for wing in range(rng.choice([1, 1, 2, 3])):
            _add_wing(rng, scene, centre.tolist(), angle, length, width, eaves, clear and is_hall and not wing)
            centre, angle = centre + rng.uniform(-1, 1, 2) * (length + width) / 2, angle + np.pi / 2
            length, width = length * rng.uniform(0.5, 1), width * rng.uniform(0.5, 1)
            eaves = max(2.3, eaves * rng.uniform(0.5, 1.3))


def _add_wing(
    rng: Generator,
    scene: Scene,
    centre: list[float],
    angle: float,
    length: float,
    width: float,
    eaves: float,
    clear: bool,
) -> None:
    """`length` and `width` are measured from the centre."""
    reach = float(np.hypot(length, width))
    first, last = np.searchsorted(scene.x, np.array([centre[0] - reach, centre[0] + reach], np.float32))
    rows = first + np.flatnonzero(np.abs(scene.y[first:last] - centre[1]) < reach)
    x, y = scene.x[rows] - centre[0], scene.y[rows] - centre[1]
    u, v = np.cos(angle) * x + np.sin(angle) * y, np.cos(angle) * y - np.sin(angle) * x
    inward = np.minimum(length - np.abs(u), width - np.abs(v))
    inside = inward > 0
    if width > 12 and rng.random() < 0.2:  # around a courtyard
        inside &= inward < rng.uniform(0.4, 0.8) * width
    rows, u, v, inward = rows[inside], u[inside], v[inside], inward[inside]
    if not len(rows):
        return
    pitch, bay = min(rng.uniform(0.15, 1.1), rng.uniform(2, 12) / width), rng.uniform(5, 20)
    shape = rng.choice(6, p=[0.35, 0.1, 0.15, 0.1, 0.1, 0.2] if width > 9 else [0.22, 0.4, 0.28, 0.06, 0.04, 0])
    # Flat, gabled, hipped, lean-to, vaulted, or a row of gables.
    profiles = (0 * v, width - np.abs(v), inward, (width + v) / 2, width - v * v / width, np.abs(v % bay - bay / 2))
    roof = pitch * profiles[shape]
    if shape == 0 and rng.random() < 0.6:  # a parapet, and plant on the roof
        roof += rng.uniform(0, 1) * (inward < 0.5) + rng.uniform(0, 3) * ((u % (1.7 * bay) < 3) & (v % bay < 2.5))
    terrain = scene.terrain[rows]
    # On a hillside the roof comes close to the ground behind the house.
    height = max(terrain.mean() + eaves, terrain.max() + rng.uniform(0.3, 2.5)) + roof - terrain
    on_wall = inward < rng.uniform(-0.1, 0.25)
    height[on_wall] *= rng.uniform(0.05, 1, on_wall.sum())
    hit = (height > scene.height[rows]) | ((scene.kinds[rows] != BUILDING) & (scene.returns[rows] % 16 > 1))
    hit |= clear
    rows = rows[hit]
    scene.height[rows], scene.kinds[rows], scene.returns[rows] = height[hit], BUILDING, SINGLE_RETURN


def _lattice(rng: Generator, scene: Scene, spacing: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each point's place in its square of a turned lattice, and four random numbers [4, n] of that square."""
    u, v = (axis / spacing for axis in turned(rng, scene, 100))
    column, row = np.floor(u), np.floor(v)
    square = (column * 67 + row).astype(np.int32) & 4095
    return (
        (u - column - 0.5) * spacing,
        (v - row - 0.5) * spacing,
        rng.random((4, 4096), np.float32).take(square, axis=1),
    )


def add_plants(rng: Generator, scene: Scene, tallest: float, cover: float) -> None:
    """One layer of trees or shrubs, in patches."""
    spacing = 1.5 + tallest * rng.uniform(0.3, 0.6)
    u, v, (shift_u, shift_v, size, chance) = _lattice(rng, scene, spacing)
    off_centre = np.hypot(u + (shift_u - 0.5) * spacing / 3, v + (shift_v - 0.5) * spacing / 3)
    off_centre /= spacing * (0.3 + 0.35 * size)
    grows = chance < cover + 0.35 * waves(rng, scene, spread(rng, 40, 200), 3)
    rows = np.flatnonzero(grows & (off_centre < 1) & (rng.random(len(scene), np.float32) > spread(rng, 0.03, 0.6)))
    crown = tallest * (0.5 + 0.5 * size[rows]) * (1 - rng.uniform(0.3, 0.8) * off_centre[rows] ** rng.uniform(1, 2.5))
    height = crown * (1 - 0.9 * rng.random(len(rows), np.float32) ** spread(rng, 2, 10))
    hit = height > scene.height[rows]
    scene.height[rows[hit]], scene.kinds[rows[hit]] = height[hit], VEGETATION


def add_thicket(rng: Generator, scene: Scene, density: float) -> None:
    """Scrub, tall crops or a canopy, so close that few pulses reach the ground. Only its roughness gives it away."""
    tallest = spread(rng, 1.3, 25)
    inward = waves(rng, scene, spread(rng, 20, 130), 3) - rng.uniform(-0.4, 1.2)
    crowns = 1 + rng.uniform(0.06, 0.2) * waves(rng, scene, 2 + tallest * spread(rng, 0.6, 2))
    top = tallest * np.sqrt((inward / spread(rng, 0.05, 0.6)).clip(0, 1)) * crowns
    height = top - rng.standard_exponential(len(top), np.float32) * (0.1 + tallest * spread(rng, 0.01, 0.15))
    stopped = rng.random(len(top), np.float32) > max(spread(rng, 0.003, 0.08), spread(rng, 0.006, 0.06) / density)
    rows = np.flatnonzero(stopped & (height > scene.height.clip(min=0.1)) & (scene.kinds != BUILDING))
    scene.height[rows], scene.kinds[rows] = height[rows], VEGETATION


def add_vehicles(rng: Generator, scene: Scene) -> None:
    u, v, (length, height, _, chance) = _lattice(rng, scene, rng.uniform(6, 14))
    parked = chance < 0.3 * waves(rng, scene, 70, 3)
    rows = np.flatnonzero(parked & (np.abs(u) < 1.8 + length) & (np.abs(v) < 0.9) & (scene.kinds == GROUND))
    scene.height[rows], scene.kinds[rows] = (1.3 + height[rows] ** 4 * 1.5) * (1 - 0.3 * (np.abs(u[rows]) > 1.2)), OTHER


def add_rows(rng: Generator, scene: Scene, side: float) -> None:
    """Long and narrow things that are no embankments, alone or side by side: trains, walls or clipped hedges."""
    u, v = turned(rng, scene, side)
    spacing = rng.uniform(4.5, 12)
    is_open = ((scene.kinds & GROUND) > 0) & (v > 0) & (v < spacing * rng.choice([1, 1, 2, 5]))
    u += np.sin(v // spacing * 5) * 40
    rows = np.flatnonzero(is_open & (np.abs(u) < spread(rng, 20, 150)) & (v % spacing < rng.uniform(1, 4.2)))
    scene.height[rows] = rng.uniform(1.5, 4.5) + rng.normal(0, spread(rng, 0.03, 0.3), len(rows))
    scene.kinds[rows] = OTHER | VEGETATION | BUILDING


def with_outliers(rng: Generator, scene: Scene, density: float) -> Scene:
    """Adds points below the ground, scattered and in clusters, and a few far above it."""
    parts = [scene]

    def add(rows: np.ndarray, heights: np.ndarray, kind: np.uint8 = NOISE) -> None:
        part = scene.take(rows)
        part.x, part.y = (
            np.abs(axis + rng.uniform(-0.4, 0.4, len(rows))).astype(np.float32) for axis in (part.x, part.y)
        )
        part.height[:], part.kinds[:] = heights, kind
        parts.append(part)

    if rng.random() < 0.7:
        rows = rng.integers(len(scene), size=int(len(scene) * spread(rng, 0.0005, 0.05)) + 1)
        shallowest = spread(rng, 0.8, 8)
        add(rows, -shallowest * spread(rng, 1.5, 60) ** rng.random(len(rows)))
    for centre in rng.integers(len(scene), size=rng.choice([0, 1, 3, 10])):
        radius, depth = spread(rng, 1, 12), spread(rng, 1.5, 120)
        near = np.flatnonzero(np.abs(scene.x - scene.x[centre]) < radius * spread(rng, 0.4, 1))
        near = near[np.hypot(scene.x[near] - scene.x[centre], scene.y[near] - scene.y[centre]) < radius]
        rows = rng.choice(near, int(min(len(near) * spread(rng, 0.1, 1.2), 100 * density, len(scene) / 100)) + 2)
        add(rows, -np.maximum(1, depth + rng.normal(0, spread(rng, 0.05, 0.1 + depth / 4), len(rows))))
    if rng.random() < 0.3:
        rows = rng.integers(len(scene), size=int(len(scene) * spread(rng, 0.0001, 0.003)) + 1)
        add(rows, rng.uniform(40, 200, len(rows)), OTHER)
    return Scene.join(parts)
