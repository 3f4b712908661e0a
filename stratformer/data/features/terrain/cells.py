"""Reduces points to three candidates for the terrain in each square metre: the lowest, a low one and the highest.

The lowest is the ground under trees. The second is the ground above a few outliers. A point is packed into one integer
(cell, height, place in the cell, in centimetres), so that one sort finds them, whatever the order of the rows.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

MOST_COUNTED = 9  # A cell's points are counted up to this. The second candidate is the median of the lowest so many.
_PLACE_BITS, _HEIGHT_BITS, _AXIS_BITS = 7, 27, 11
_HEIGHT_SHIFT = 2 * _PLACE_BITS
_CELL_SHIFT = _HEIGHT_SHIFT + _HEIGHT_BITS


class Cells(NamedTuple):
    """A raster of square metres, indexed [x, y].

    Attributes:
        counts: uint8 [X, Y], the number of points, up to `MOST_COUNTED`.
        points: float32 [3 candidates, 3, X, Y]: x and y from the cell's centre, and z. Zero in an empty cell.
    """

    counts: np.ndarray
    points: np.ndarray


def centimetres(lengths: np.ndarray) -> np.ndarray:
    return np.rint(lengths * 100).astype(np.int64)


def pack(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Keys for coordinates in whole centimetres, with x and y from 0 to 2 km and z within 600 km of 0."""
    column, row = x // 100, y // 100
    height = (z + (1 << _HEIGHT_BITS - 1)).clip(0, (1 << _HEIGHT_BITS) - 1)
    place = (x - 100 * column) << _PLACE_BITS | (y - 100 * row)
    return (column << _AXIS_BITS | row) << _CELL_SHIFT | height << _HEIGHT_SHIFT | place


def cell_of(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return keys >> _CELL_SHIFT + _AXIS_BITS, keys >> _CELL_SHIFT & (1 << _AXIS_BITS) - 1


def moved(keys: np.ndarray, columns: int, rows: int) -> np.ndarray:
    return keys + ((columns << _AXIS_BITS) + rows << _CELL_SHIFT)


def essentials(keys: np.ndarray) -> np.ndarray:
    """Sorts keys and drops those that cannot become a candidate, whichever points are added later."""
    keys = np.sort(keys)
    cell = keys >> _CELL_SHIFT
    kept = np.ones(len(keys), bool)
    kept[MOST_COUNTED:-1] = (cell[MOST_COUNTED:-1] != cell[: -MOST_COUNTED - 1]) | (
        cell[MOST_COUNTED:-1] != cell[MOST_COUNTED + 1 :]
    )
    return keys[kept]


def rasterise(keys: np.ndarray, shape: tuple[int, int]) -> tuple[Cells, np.ndarray]:
    """The raster of sorted keys, and the candidates' places [3, occupied cells] among the keys."""
    first = np.flatnonzero(np.diff(keys >> _CELL_SHIFT, prepend=-1))
    counts = np.diff(first, append=len(keys))
    counted = np.minimum(counts, MOST_COUNTED)
    places = np.stack([first, first + (counted - 1) // 2, first + counts - 1])
    chosen, mask = keys[places], (1 << _PLACE_BITS) - 1
    z = (chosen >> _HEIGHT_SHIFT & (1 << _HEIGHT_BITS) - 1) - (1 << _HEIGHT_BITS - 1)
    cells = Cells(np.zeros(shape, np.uint8), np.zeros((3, 3, *shape), np.float32))
    column, row = cell_of(chosen[0])
    cells.counts[column, row] = counted
    cells.points[:, :, column, row] = np.stack([(chosen >> _PLACE_BITS & mask) - 50, (chosen & mask) - 50, z], 1) / 100
    return cells, places


def distinct(counts: np.ndarray) -> np.ndarray:
    """Bool [3, X, Y]: the candidates that exist and are not the same point as a lower one."""
    return np.stack([counts > 0, counts > 2, counts > 1])
