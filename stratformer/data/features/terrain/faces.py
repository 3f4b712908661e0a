"""Lets each unbroken surface decide together whether it is ground or roof.

The network sees some 60 m. On a plateau or a wide roof it errs in patches, with no wall between them and the rest.
"""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from stratformer.data.features.terrain.cells import Cells
from stratformer.data.features.terrain.network import GROUND, KINDS

_BUILDING = KINDS.index("building")
_WIDEST_GAP = 3  # metres to the nearest point, beyond which a face ends
_STEP, _GRADIENT = 0.15, 0.2  # Neighbours on a face differ by at most the step plus this rise over their distance.


def agree_on_faces(cells: Cells, beliefs: np.ndarray, most_odds: float) -> None:
    """Multiplies the odds of ground against building by those of the whole face, up to `most_odds`, in place."""
    ground, building = beliefs[:, GROUND], beliefs[:, _BUILDING]
    is_solid = (cells.counts > 0) & (ground[0] + building[0] > 0.5)
    if not is_solid.any():
        return
    faces = _faces(cells.points[0], is_solid)[is_solid]
    for_ground, for_building = (np.bincount(faces, belief[0][is_solid]) + 5 for belief in (ground, building))
    odds = np.ones(is_solid.shape, np.float32)
    odds[is_solid] = ((for_ground / for_building) ** 2).clip(1 / most_odds, most_odds)[faces]
    odds = np.where(cells.points[:, 2] < cells.points[0, 2] + 0.5, odds, 1)
    # Only the loser is lowered, so a bridge, which is one face with its road, can still be other.
    ground *= np.minimum(odds, 1)
    building /= np.maximum(odds, 1)
    beliefs /= beliefs.sum(axis=1, keepdims=True)


def _faces(points: np.ndarray, is_solid: np.ndarray) -> np.ndarray:
    """Numbers the connected faces of `points` [3, X, Y], on a raster with a pixel for each cell and each link."""
    gap, (column, row) = ndimage.distance_transform_edt(~is_solid, return_indices=True)
    nearest = points[:, column, row]
    nearest[0] += column
    nearest[1] += row
    pixels = np.zeros(2 * np.array(is_solid.shape) - 1, bool)
    pixels[::2, ::2] = gap <= _WIDEST_GAP
    for axis, links in ((1, pixels[1::2, ::2]), (2, pixels[::2, 1::2])):
        x, y, z = np.diff(nearest, axis=axis)
        links[:] = np.abs(z) <= _STEP + _GRADIENT * np.sqrt(x * x + y * y)
    return ndimage.label(pixels)[0][::2, ::2]
