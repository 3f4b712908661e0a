"""Lets each unbroken surface decide together whether it is ground or roof.

The network sees some 60 m. On a plateau or a wide roof it errs in patches, with no wall between them and the rest.
"""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from stratformer.data.features.terrain.cells import Cells
from stratformer.data.features.terrain.evidence import opening
from stratformer.data.features.terrain.network import BUILDING, GROUND

_WIDEST_GAP = 3  # metres to the nearest point, beyond which a face ends
_LOWEST_WALL, _RIM, _WIDEST_BRIDGE, _WIDEST_ROOF = 1.5, 3, 30, 250  # metres
_STEP, _GRADIENT = 0.15, 0.2  # Neighbours on a face differ by at most the step plus this rise over their distance.


def agree_on_faces(cells: Cells, beliefs: np.ndarray, most_odds: float) -> None:
    """In place: open land has no roofs; elsewhere a cell's odds of ground take on its face's, up to `most_odds`."""
    ground, building = beliefs[:, GROUND], beliefs[:, BUILDING]
    is_solid = (cells.counts > 0) & (ground[0] + building[0] > 0.5)
    if not is_solid.any():
        return
    faces, surface = _faces(cells.points[0], is_solid)
    near_edge = surface - ndimage.minimum_filter(surface, 2 * _RIM + 1) > _LOWEST_WALL
    is_open = _cannot_be_roofs(faces, surface, near_edge)[faces]
    # A bridge is one face with its road. A slope stands out at the tile's border too, but has no edge.
    stands_out = surface - opening(surface, _WIDEST_BRIDGE // 2) > _LOWEST_WALL
    is_open &= ~(stands_out & ndimage.maximum_filter(near_edge & is_open, _WIDEST_BRIDGE + 1))
    faces = faces[is_solid]
    for_ground, for_building = (np.bincount(faces, belief[0][is_solid]) + 5 for belief in (ground, building))
    odds = np.ones(is_solid.shape, np.float32)
    odds[is_solid] = ((for_ground / for_building) ** 2).clip(1 / most_odds, most_odds)[faces]
    on_face = abs(cells.points[:, 2] - surface) < 0.5  # also above an outlier
    ground += building * (is_open & on_face)
    building *= ~(is_open & on_face)
    odds = np.where(on_face & ~is_open, odds, 1)
    # Only the loser is lowered, so a bridge, which is one face with its road, can still be other.
    ground *= np.minimum(odds, 1)
    building /= np.maximum(odds, 1)
    beliefs /= beliefs.sum(axis=1, keepdims=True)


def _cannot_be_roofs(faces: np.ndarray, surface: np.ndarray, near_edge: np.ndarray) -> np.ndarray:
    """The wide faces that lie low or lack walls. To the network, a bare field looks like the middle of a hall."""
    area = np.bincount(faces.ravel())
    walls = np.bincount(faces[near_edge], minlength=len(area)) / _RIM
    is_raised = surface - opening(surface, _WIDEST_ROOF) > _LOWEST_WALL
    lies_low = np.bincount(faces[is_raised], minlength=len(area)) < area / 2
    # A tile's border may hide three sides of a house, or two of a hall.
    side = np.sqrt(area)
    lacks_walls = walls < side * np.where(side < 80, 0.5, 1.5)
    return (side >= 45) & (lies_low | lacks_walls | (side > _WIDEST_ROOF))


def _faces(points: np.ndarray, is_solid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's face and nearest height, for `points` [3, X, Y]. Cells and their links are pixels of one image."""
    gap, (column, row) = ndimage.distance_transform_edt(~is_solid, return_indices=True)
    nearest = points[:, column, row]
    nearest[0] += column
    nearest[1] += row
    pixels = np.zeros(2 * np.array(is_solid.shape) - 1, bool)
    pixels[::2, ::2] = gap <= _WIDEST_GAP
    for axis, links in ((1, pixels[1::2, ::2]), (2, pixels[::2, 1::2])):
        x, y, z = np.diff(nearest, axis=axis)
        links[:] = np.abs(z) <= _STEP + _GRADIENT * np.sqrt(x * x + y * y)
    return ndimage.label(pixels)[0][::2, ::2], nearest[2]
