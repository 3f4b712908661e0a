"""Divides a scene of any size into blocks that fit in memory. A block is a column of many tiles, with their margins."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stratformer.checkpoint.settings import Tiling
from stratformer.data.points import Points
from stratformer.data.preprocessing import Preprocessing
from stratformer.errors import InputError
from stratformer.inference.tiles.spool import Columns, Spool
from stratformer.inference.tiles.tiling import Box, voxel_centres

POINTS_PER_BLOCK = 1_000_000
_WIDEST_SCENE = 2.0**36  # voxels; float64 then still resolves a small part of one
_GRID_PERIOD = 64  # voxels; the coarser grids of features and networks repeat after so many
_RIM = 8  # voxels beside a scene that its tiles cover too: a voxel on the border may be shown by a borrowed point


class SpooledScene:
    """The usable points of one scene, added chunk by chunk and in row order, then taken out block by block.

    Attributes:
        num_rows: rows of the source, usable or not.
        low, high: float64 [3], the corners of what the tiles cover: the usable points, unless `widen` adds more.
        unit_known: whether a CRS, the user or an earlier check has settled the unit, so that it needs no guess.
    """

    def __init__(self, name: str, preprocessing: Preprocessing, tiling: Tiling, scratch: Path | None = None) -> None:
        self.name, self.scratch = name, scratch
        self.num_rows = self.num_usable = 0
        self.unit_known = False
        self.low, self.high = np.full(3, np.inf), np.full(3, -np.inf)
        self._origin: np.ndarray | None = None
        self._preprocessing, self._voxel_size, self._tiling = preprocessing, preprocessing.voxel_size, tiling
        # In voxels: the tiles' margin, the features' halo around that, and one for points off their voxel's centre.
        self._reach = tiling.margin() + preprocessing.halo / preprocessing.voxel_size + 1
        self._spool = Spool(scratch)

    @property
    def reach(self) -> float:
        """How far away, in scene units, a point outside the scene can still change a result."""
        return max((self._reach + 1) * self._voxel_size, self._preprocessing.context)

    def add(self, points: Points, num_rows: int) -> None:
        """Add the usable points of the next `num_rows` rows."""
        self.num_rows += num_rows
        self.num_usable += len(points)
        if len(points):
            low, high = points.bounds()
            self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
            self._spool.append(_columns(points, points.rows))

    def widen(self, low: np.ndarray, high: np.ndarray, wholly: bool) -> None:
        """Take on the grids of the scan from `low` to `high` that holds this scene, and if `wholly` its tiles."""
        rim, period = (np.inf if wholly else _RIM) * self._voxel_size, _GRID_PERIOD * self._voxel_size
        self.low, self.high = np.maximum(self.low - rim, low), np.minimum(self.high + rim, high)
        self._origin = low + np.floor((self.low - low) / period) * period

    def borrow(self, points: Points) -> None:
        """Add those points of an adjacent scene that are within reach. They are seen, but get no label."""
        beyond = np.maximum(self.low - points.xyz, points.xyz - self.high)[:, :2].max(axis=1)
        near = points.take(beyond <= self.reach)
        if near.superpoints is not None:
            near.superpoints = -2 - near.superpoints  # Keeps their ids apart from ours.
        self._spool.append(_columns(near, np.full(len(near), -1)))

    def blocks(self) -> Iterator[tuple[Points, Box]]:
        """Each block's points, measured from the corner of the grids, and the box that it owns. Can be run once."""
        if not self.num_usable:
            return
        if not (self.high - self.low).max() < _WIDEST_SCENE * self._voxel_size:
            raise InputError(
                f"{self.name}: the points reach from {self.low.tolist()} to {self.high.tolist()}, too far for voxels "
                f"of {self._voxel_size}. Remove the stray points, or set the coordinates of missing ones to NaN."
            )
        first, last = voxel_centres(self._from_origin(np.stack([self.low, self.high])), self._voxel_size)
        lookups = self._preprocessing.fit(
            lambda: (self._from_origin(piece["xyz"]) for piece in self._spool.pieces()), np.zeros(3)
        )
        for spool, box in self._divide(self._spool, Box.of_scene(first, last, self._tiling.shift)):
            points = self._load(spool)
            if self._origin is not None:  # What `fit` alone can reach is not needed any more.
                points = points.take(box.contains(voxel_centres(points.xyz.T, self._voxel_size), self._reach))
            if np.any(points.rows != -1):  # not only borrowed ones
                yield self._preprocessing.add_fitted(points, lookups), box

    def _divide(self, spool: Spool, box: Box) -> Iterator[tuple[Spool, Box]]:
        axis = int(np.argmax(box.size[:2]))  # Never z: a height needs its whole column.
        # Halves much narrower than their margins would repeat the same points many times.
        if spool.num_rows <= POINTS_PER_BLOCK or box.size[axis] <= max(2 * self._reach, self._tiling.full_width):
            if spool.num_rows:
                yield spool, box
            return
        halves = box.halves(axis)
        lower, upper = Spool(self.scratch), Spool(self.scratch)
        cut = halves[0].high[axis]
        for piece in spool.pieces():
            position = voxel_centres(self._from_origin(piece["xyz"][:, axis], axis), self._voxel_size)
            for half, near in ((lower, position < cut + self._reach), (upper, position >= cut - self._reach)):
                half.append({name: column.compress(near, axis=0) for name, column in piece.items()})
        spool.close()
        yield from self._divide(lower, halves[0])
        yield from self._divide(upper, halves[1])

    def _load(self, spool: Spool) -> Points:
        pieces = list(spool.pieces())
        spool.close()
        table = {name: np.concatenate([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}
        xyz, rows, superpoints = table.pop("xyz"), table.pop("row"), table.pop("superpoints", None)
        return Points(self._from_origin(xyz), table, rows, superpoints=superpoints)

    def _from_origin(self, coordinates: np.ndarray, axis: int | slice = slice(None)) -> np.ndarray:
        """Scans lie exactly on voxel borders. Rounding removes the last bits, which depend on the origin.

        A model that must not depend on how a file was written gets at most 250 steps a voxel, which also removes
        what a conversion from feet left over.
        """
        is_steady = self._preprocessing.voxel_point == "central"
        decimals = -math.floor(math.log10(self._voxel_size / (25 if is_steady else 1e5)))
        return np.round(coordinates - (self.low if self._origin is None else self._origin)[axis], decimals)


def _columns(points: Points, rows: np.ndarray | None) -> Columns:
    assert rows is not None
    superpoints = {} if points.superpoints is None else {"superpoints": points.superpoints}
    return {"xyz": points.xyz, "row": rows, **superpoints, **points.attributes}
