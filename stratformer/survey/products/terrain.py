"""The terrain's height at the centres of cells, from the mean ground point of each."""

from __future__ import annotations

import itertools

import numpy as np
from scipy import ndimage
from scipy.spatial import Delaunay, QhullError, cKDTree

_RIDGE = 0.01  # in cells squared; keeps the slope across a single line of cells at zero


def terrain_from(sums: np.ndarray, wanted: np.ndarray, reach: float) -> np.ndarray:
    """Returns [x, y] heights, NaN where a cell is not `wanted` or is further than half of `reach` cells from ground.

    Args:
        sums: [4, x, y], each cell's ground points: their number, and the sums of their x and y within it, and of z.
    """
    occupied = sums[0] > 0
    x, y, z = sums[1:] / np.maximum(sums[0], 1)
    slope_x, slope_y = _slopes(occupied, x, y, z)
    terrain = np.where(occupied, z + slope_x * (0.5 - x) + slope_y * (0.5 - y), np.nan)
    # Only the cells around the gaps are triangulated, which in dense scans are few.
    rim = occupied & ~ndimage.binary_erosion(occupied, np.ones((3, 3)))
    gaps = wanted & ~occupied
    if rim.any() and gaps.any():
        corners = np.argwhere(rim) + np.column_stack([x[rim], y[rim]])
        terrain[gaps] = _interpolated(corners, z[rim], np.argwhere(gaps) + 0.5, reach)
    return terrain


def _slopes(occupied: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the plane through each cell's mean point that best fits those of the eight cells around."""
    xx, xy, yy, xz, yz = np.zeros((5, *z.shape), np.float32)
    spans = {-1: (slice(1, None), slice(-1)), 0: (slice(None), slice(None)), 1: (slice(-1), slice(1, None))}
    for i, j in itertools.product(spans, repeat=2):
        here, there = zip(spans[i], spans[j], strict=True)
        dx, dy, dz = ((axis[there] - axis[here] + step) * occupied[there] for axis, step in ((x, i), (y, j), (z, 0)))
        for total, product in ((xx, dx * dx), (xy, dx * dy), (yy, dy * dy), (xz, dx * dz), (yz, dy * dz)):
            total[here] += product
    xx, yy = xx + _RIDGE, yy + _RIDGE
    determinant = xx * yy - xy**2
    return (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant


def _interpolated(corners: np.ndarray, z: np.ndarray, places: np.ndarray, reach: float) -> np.ndarray:
    """Linear within triangles no wider than `reach`, and otherwise the nearest corner's height."""
    distances, nearest = cKDTree(corners).query(places, distance_upper_bound=reach / 2)
    heights = np.append(z, np.nan)[nearest]
    try:
        mesh = Delaunay(corners)
    except (QhullError, ValueError):  # too few corners, or all on one line
        return heights
    found = mesh.find_simplex(places)
    triangles = mesh.simplices[found]
    a, b, c = (corners[triangles[:, corner]] - places for corner in range(3))
    weights = np.column_stack([p[:, 0] * q[:, 1] - p[:, 1] * q[:, 0] for p, q in ((b, c), (c, a), (a, b))])
    is_narrow = np.abs([a, b, c]).max(axis=(0, 2)) < reach
    inside = (found >= 0) & np.isfinite(distances) & is_narrow & (weights.sum(axis=1) != 0)
    heights[inside] = (weights * z[triangles]).sum(axis=1)[inside] / weights.sum(axis=1)[inside]
    return heights
