"""The terrain of a scene of any size, worked out in square sheets that each see a margin of their neighbours."""

from __future__ import annotations

import itertools
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from stratformer._files import NPY_LOCK
from stratformer.data.features.terrain import cells
from stratformer.data.features.terrain.network import KINDS, STRIDE
from stratformer.data.features.terrain.surface import Judge, describe_cells
from stratformer.settings import require

COLUMNS = ("height", "below_top", "count", "slope", *KINDS)
MARGIN = 80  # metres, like the side
_SIDE = 416
_POINTS_AT_ONCE = 1 << 16  # so that the temporary arrays stay in the cache
_BYTES_IN_MEMORY = 1 << 26
_MOST_AREA_PER_POINT, _MOST_EMPTY_AREA = 200, 1e6  # square metres

_Place = tuple[int, int]


class Sheets:
    """Reads a scene's points once, then gives the `COLUMNS` of any of them. Lengths are in metres.

    Args:
        anchor: a corner of the grid. With the scene's minimum, results do not depend on the origin.
    """

    def __init__(self, judge: Judge, pieces: Iterable[np.ndarray], anchor: np.ndarray) -> None:
        self._anchor = anchor
        self._file, self._lock = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: dict[_Place, int] = {}
        parts: dict[_Place, list[np.ndarray]] = {}
        for xyz in pieces:
            for place, _, local in self._by_sheet(xyz):
                found = parts.setdefault(place, [])
                found.append(cells.essentials(cells.pack(*local)))
                if sum(map(len, found)) > 2 * len(found[0]):
                    found[:] = [cells.essentials(np.concatenate(found))]
        keys = {place: np.concatenate(parts.pop(place)) for place in list(parts)}
        _refuse_nearly_empty(list(keys.values()))
        for place in keys:
            self._starts[place] = self._file.tell()
            for array in _describe_sheet(judge, keys, place):
                np.save(self._file, array)

    def __call__(self, xyz: np.ndarray) -> np.ndarray:
        """Float32 [n, COLUMNS] for points that were among the pieces."""
        values = np.empty((len(xyz), len(COLUMNS)), np.float32)
        for place, rows, local in self._by_sheet(xyz):
            with self._lock:
                self._file.seek(self._starts[place])
                with NPY_LOCK:
                    numbers, table = np.load(self._file), np.load(self._file)
            record_of_cell = np.zeros(_SIDE**2, np.int32)
            record_of_cell[numbers] = np.arange(len(numbers))
            beliefs = table["beliefs"].astype(np.float32).reshape(-1, len(KINDS))
            for start in range(0, len(rows), _POINTS_AT_ONCE):
                some = slice(start, start + _POINTS_AT_ONCE)
                values[rows[some]] = _describe_points(local[:, some], record_of_cell, table, beliefs)
        return values

    def _by_sheet(self, xyz: np.ndarray) -> Iterator[tuple[_Place, np.ndarray, np.ndarray]]:
        """Each sheet's place, its rows of `xyz`, and their coordinates [3, n] in centimetres from its corner."""
        if not len(xyz):
            return
        local = cells.centimetres(np.subtract(xyz.T, self._anchor[:, None], order="C"))
        places = local[:2] // (100 * _SIDE)
        local[:2] -= places * (100 * _SIDE)
        column, row = places - places.min(axis=1, keepdims=True)
        numbers = column * (row.max() + 1) + row
        order = np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            yield (int(places[0, rows[0]]), int(places[1, rows[0]])), rows, local.take(rows, axis=1)


def _refuse_nearly_empty(sheets: list[np.ndarray]) -> None:
    """The cost follows the area, so a few points over many kilometres would take minutes and mean nothing."""
    counts = np.array([len(keys) for keys in sheets])
    areas = np.array([np.prod(np.ptp(cells.cell_of(keys), axis=1) + STRIDE) for keys in sheets])
    sparse = areas > _MOST_AREA_PER_POINT * counts
    require(
        areas[sparse].sum() <= _MOST_EMPTY_AREA or counts[sparse].sum() < counts[~sparse].sum(),
        f"Its points are too sparse for the terrain feature: under one in {_MOST_AREA_PER_POINT} square metres. "
        "If they are not in metres, convert them with --scale; if the scan was thinned, use the full one.",
    )


def _describe_sheet(judge: Judge, keys: dict[_Place, np.ndarray], place: _Place) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of a sheet's occupied cells, and their records."""
    parts = []
    for east, north in itertools.product((-1, 0, 1), repeat=2):
        if (others := keys.get((place[0] + east, place[1] + north))) is not None:
            others = cells.moved(others, (east + 1) * _SIDE, (north + 1) * _SIDE)
            column, row = cells.cell_of(others)
            near = (np.minimum(column, row) >= _SIDE - MARGIN) & (np.maximum(column, row) < 2 * _SIDE + MARGIN)
            parts.append(others[near])
    seen = np.sort(np.concatenate(parts))
    column, row = (axis // STRIDE * STRIDE for axis in cells.cell_of(seen))
    west, south = int(column.min()), int(row.min())
    raster, _ = cells.rasterise(cells.moved(seen, -west, -south), (np.ptp(column) + STRIDE, np.ptp(row) + STRIDE))
    column, row = np.indices(raster.counts.shape) + np.array([west - _SIDE, south - _SIDE])[:, None, None]
    own = (raster.counts > 0) & (np.minimum(column, row) >= 0) & (np.maximum(column, row) < _SIDE)
    return (column * _SIDE + row)[own].astype(np.int32), describe_cells(judge, raster, own)


def _describe_points(
    local: np.ndarray, record_of_cell: np.ndarray, table: np.ndarray, beliefs: np.ndarray
) -> np.ndarray:
    column, row = local[:2] // 100
    records = record_of_cell.take(column * _SIDE + row)
    cell = table.take(records)
    x, y, z = (
        axis.astype(np.float32) / 100 for axis in (local[0] - 100 * column - 50, local[1] - 100 * row - 50, local[2])
    )
    terrain = (cell["level"] + cell["along_x"] * x + cell["along_y"] * y).clip(cell["floor"], cell["ceiling"])
    low, middle, top = cell["heights"].T
    values = np.empty((len(z), len(COLUMNS)), np.float32)
    values[:, 0], values[:, 1], values[:, 2] = z - terrain, top - z, cell["count"]
    values[:, 3] = np.sqrt(cell["along_x"] ** 2 + cell["along_y"] ** 2)
    # A point takes the beliefs about the candidate nearest in height. The 2 mm keep rounding from deciding a tie.
    values[:, 4:] = beliefs.take(3 * records + (2 * z > low + middle + 0.002) + (2 * z > middle + top + 0.002), axis=0)
    return values
