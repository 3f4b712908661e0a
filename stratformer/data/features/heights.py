"""Height above the local ground, estimated on a horizontal grid in a way that resists low outliers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

# A cell's low is raised to the third lowest of the 5 x 5 cells around it, so one or two stray cells do not count.
_OUTLIER_REACH = 2
_OUTLIER_RANK = 2
_MAX_GRID_CELLS = 1 << 21
_MAX_CELLS_PER_POINT = 256


class Surface(NamedTuple):
    """A ground estimate: the lowest level within a square that reaches ``radius`` to each side.

    If ``follows_slope``, it is the highest of those levels within the same square (a morphological opening). That
    coincides with any plane, however steep, and passes beneath whatever is narrower than twice the radius.
    """

    radius: float
    follows_slope: bool

    def window(self, cell_size: float) -> int:
        """The square's side in cells."""
        return 2 * max(1, round(self.radius / cell_size)) + 1

    def reach(self, cell_size: float) -> int:
        """How many cells away a point can still matter."""
        return self.window(cell_size) // 2 * (2 if self.follows_slope else 1) + _OUTLIER_REACH


def heights_above(xyz: np.ndarray, surfaces: Sequence[Surface], cell_size: float) -> np.ndarray:
    """Returns float32 [n, surfaces]: each point's height above each surface. The grid has a corner at x = y = 0."""
    heights = np.zeros((len(xyz), len(surfaces)), dtype=np.float32)
    if not heights.size:
        return heights
    cells = np.floor(xyz.T[:2] / cell_size, order="C").astype(np.int64)
    reach = max(surface.reach(cell_size) for surface in surfaces)
    return _heights_by_halves(cells, xyz[:, 2], surfaces, cell_size, reach)


def _heights_by_halves(
    cells: np.ndarray, z: np.ndarray, surfaces: Sequence[Surface], cell_size: float, reach: int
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
    cell_of_point: np.ndarray, shape: list[int], z: np.ndarray, surfaces: Sequence[Surface], cell_size: float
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
        if surface.follows_slope:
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
