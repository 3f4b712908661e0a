"""Height above the local ground, estimated on a horizontal grid in a way that resists low outliers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from stratformer.data.features.base import Feature
from stratformer.data.points import Points
from stratformer.settings import Positive, require, settings

_CELL_VOXELS = 2
_MAX_RADIUS_VOXELS = 2000  # the ground is estimated on a dense grid, several radii wide
# A cell's low is raised to the third lowest of the 5 x 5 cells around it, so one or two stray cells do not count.
_OUTLIER_REACH = 2
_OUTLIER_RANK = 2
_MAX_GRID_CELLS = 1 << 21
_MAX_CELLS_PER_POINT = 256


@settings()
class Height(Feature):
    """Above the lowest level within a square that reaches `radius` to each side."""

    radius: Positive
    lengths = ("radius",)

    def window(self, cell_size: float) -> int:
        """The square's side in cells."""
        return 2 * max(1, round(self.radius / cell_size)) + 1

    def reach(self, voxel_size: float) -> float:
        require(
            self.radius <= _MAX_RADIUS_VOXELS * voxel_size,
            f"The feature {self.key} reaches over more than {_MAX_RADIUS_VOXELS} voxels of {voxel_size:g}. "
            "Give its radius and data.voxel_size in the same unit, that of the files.",
        )
        return (self.reach_in_cells(_CELL_VOXELS * voxel_size) + 1) * (_CELL_VOXELS * voxel_size)

    def reach_in_cells(self, cell_size: float) -> int:
        return self.window(cell_size) // 2 * (2 if isinstance(self, Relief) else 1) + _OUTLIER_REACH

    def measure(self, points: Points, voxel_size: float) -> np.ndarray:
        return self.measure_together([self], points, voxel_size)[0]

    @classmethod
    def measure_together(cls, features: Sequence[Height], points: Points, voxel_size: float) -> list[np.ndarray]:
        if not len(points):
            return [np.zeros(0)] * len(features)
        cell_size = _CELL_VOXELS * voxel_size
        cells = np.floor(points.xyz.T[:2] / cell_size, order="C").astype(np.int64)
        reach = max(feature.reach_in_cells(cell_size) for feature in features)
        return list(_heights_by_halves(cells, points.xyz[:, 2], features, cell_size, reach).T.copy())

    def encode(self, values: np.ndarray, xyz: np.ndarray, voxel_size: float) -> np.ndarray:
        # Linear near the ground, where a fraction of a voxel decides; logarithmic above, where only scale does.
        return np.arcsinh(values * (4 / voxel_size)) / 2


@settings()
class Relief(Height):
    """Above the highest of `Height`'s levels within the same square (a morphological opening).

    That coincides with any plane, however steep, and passes beneath whatever is narrower than twice the radius.
    """


def _heights_by_halves(
    cells: np.ndarray, z: np.ndarray, surfaces: Sequence[Height], cell_size: float, reach: int
) -> np.ndarray:
    """Halves the area until a dense grid is affordable, so that empty space between far-flung points costs nothing."""
    cells = cells - cells.min(axis=1, keepdims=True)
    shape = (cells.max(axis=1) + 1).tolist()
    if math.prod(shape) <= min(_MAX_GRID_CELLS, _MAX_CELLS_PER_POINT * len(z)) or max(shape) <= 8 * reach:
        return _heights_on_grid(cells[0] * shape[1] + cells[1], shape, z, surfaces, cell_size)
    heights = np.empty((len(z), len(surfaces)), dtype=np.float32)
    past_middle = cells[np.argmax(shape)] - max(shape) // 2
    for own, needed in ((past_middle < 0, past_middle < reach), (past_middle >= 0, past_middle >= -reach)):
        heights[own] = _heights_by_halves(cells[:, needed], z[needed], surfaces, cell_size, reach)[own[needed]]
    return heights


def _heights_on_grid(
    cell_of_point: np.ndarray, shape: list[int], z: np.ndarray, surfaces: Sequence[Height], cell_size: float
) -> np.ndarray:
    lows = np.full(math.prod(shape), np.inf)
    np.minimum.at(lows, cell_of_point, z)
    lows = lows.reshape(shape)
    supported = _without_outliers(lows)
    heights = np.empty((len(z), len(surfaces)), dtype=np.float32)
    for column, surface in enumerate(surfaces):
        window = surface.window(cell_size)
        ground = ndimage.minimum_filter(supported, window, mode="constant", cval=np.inf)
        ground = np.where(np.isfinite(ground), ground, lows)  # a lone point is its own ground
        if isinstance(surface, Relief):
            ground[np.isinf(lows)] = -np.inf
            ground = ndimage.maximum_filter(ground, window, mode="constant", cval=-np.inf)
        heights[:, column] = z - ground.take(cell_of_point)
    return heights


def _without_outliers(lows: np.ndarray) -> np.ndarray:
    """Raises pits to the level of their surroundings. A cell with too few occupied neighbours becomes empty (inf)."""
    padded = np.pad(lows, _OUTLIER_REACH, constant_values=np.inf)
    occupied = np.flatnonzero(np.isfinite(padded))
    # An insertion sort over the neighbours of occupied cells; several times faster than ndimage.rank_filter.
    lowest = [np.full(len(occupied), np.inf) for _ in range(_OUTLIER_RANK + 1)]
    for row, column in itertools.product(range(-_OUTLIER_REACH, _OUTLIER_REACH + 1), repeat=2):
        level = padded.take(occupied + (row * padded.shape[1] + column))
        for rank, kept in enumerate(lowest):
            lowest[rank], level = np.minimum(kept, level), np.maximum(kept, level)
    padded.put(occupied, np.maximum(padded.take(occupied), lowest[-1]))
    return padded[_OUTLIER_REACH:-_OUTLIER_REACH, _OUTLIER_REACH:-_OUTLIER_REACH]
