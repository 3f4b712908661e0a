"""The training surveys, with every agency's codes turned into sets of the model's classes."""

from __future__ import annotations

import csv
from dataclasses import dataclass, fields
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import laspy
import numpy as np
from scipy import ndimage

from stratformer.data.content import ContentHash
from stratformer.data.features.terrain.network import KINDS

OTHER, GROUND, VEGETATION, BUILDING, NOISE = (np.uint8(1 << index) for index in range(len(KINDS)))
ANYTHING = OTHER | GROUND | VEGETATION | BUILDING | NOISE
_SETS: dict[str, Any] = {name: 1 << index for index, name in enumerate(KINDS)} | {
    "bridge": OTHER,
    "water": GROUND | OTHER,
}
_LIDAR_HD = "1=other 2=ground 3,4,5=vegetation 6=building 9=water 17=bridge 7,18,65=noise"
_VIRTUAL_POINTS = 66


@dataclass
class Scene:
    """Points in metres, each at `height` above a terrain of elevation `terrain`, so that either can be changed.

    `kinds` has a bit for each class that the point may be. `returns` is 16 x the number of returns + its own number.
    """

    x: np.ndarray
    y: np.ndarray
    terrain: np.ndarray
    height: np.ndarray
    kinds: np.ndarray
    returns: np.ndarray

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: np.ndarray | slice) -> Scene:
        rows = np.flatnonzero(rows) if isinstance(rows, np.ndarray) and rows.dtype == bool else rows
        return Scene(*(getattr(self, column.name)[rows] for column in fields(self)))

    @staticmethod
    def join(parts: list[Scene]) -> Scene:
        return Scene(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(Scene)))


SINGLE_RETURN = np.uint8(17)


@dataclass
class Survey:
    """A file's points in random order, so that the first so many are a thinned copy. `density` is per square metre."""

    name: str
    points: Scene
    size: tuple[float, float]
    density: float
    content_hash: str


def read_surveys(data: Path) -> list[Survey]:
    """The training splits of `surveys/` and `lidarhd/`, and nothing else."""
    with (data / "surveys/MANIFEST.tsv").open(encoding="utf-8") as table:
        rows = [row for row in csv.DictReader(table, delimiter="\t") if row["file"].startswith("train/")]
    meanings = {data / "surveys" / row["file"]: row["meaning"] for row in rows}
    meanings |= dict.fromkeys(sorted(data.glob("lidarhd/train/*.laz")), _LIDAR_HD)
    return [_read(path, meaning) for path, meaning in meanings.items()]


def _read(path: Path, meaning: str) -> Survey:
    file = laspy.read(path)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(file.classification != _VIRTUAL_POINTS))
    xyz = file.xyz[rows]
    x, y, z = np.ascontiguousarray((xyz - [*xyz[:, :2].min(axis=0), np.median(xyz[:, 2])]).T, np.float32)
    of_code = np.full(256, ANYTHING)
    for codes, names in (entry.split("=") for entry in meaning.split()):
        of_code[list(map(int, codes.split(",")))] = reduce(or_, (_SETS[name] for name in names.split("|")))
    kinds = of_code[np.asarray(file.classification)[rows]]
    terrain = nearest_level(x, y, z, kinds & ~OTHER == GROUND)[x.astype(int), y.astype(int)]
    height = z - terrain
    # Agencies call strays of any height noise, and leave much unlabelled. The height narrows both down.
    stray, unlabelled = kinds == NOISE, kinds == ANYTHING
    kinds[stray & (height > -0.5)] = ANYTHING
    kinds[stray & (height > 1.5)] = OTHER | VEGETATION
    kinds[unlabelled & (height > -0.5)] = OTHER | GROUND | VEGETATION
    kinds[unlabelled & (height > 1.0)] = OTHER | VEGETATION | (0 if "vegetation" in meaning else BUILDING)
    returns = (16 * np.asarray(file.number_of_returns) + np.asarray(file.return_number))[rows].astype(np.uint8)
    area = 25 * len(np.unique(x // 5 * 4096 + y // 5))
    content = ContentHash()
    content.add(file.xyz)
    points = Scene(x, y, terrain, height, kinds, returns)
    return Survey(path.stem, points, (x.max(), y.max()), len(x) / area, content.digest)


def nearest_level(x: np.ndarray, y: np.ndarray, z: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """A raster of square metres with the height of a chosen point in, or nearest to, each."""
    level = np.full((int(x.max()) + 1, int(y.max()) + 1), np.nan, np.float32)
    level[x[chosen].astype(int), y[chosen].astype(int)] = z[chosen]
    return level[tuple(ndimage.distance_transform_edt(np.isnan(level), return_distances=False, return_indices=True))]
