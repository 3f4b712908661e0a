"""Terrain, surface and canopy of one file, on a grid whose lines are the multiples of the cell size.

A cell's value depends only on the points around it, whichever file holds them, so the files' rasters meet exactly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import ndimage

from stratformer._files import atomic_path
from stratformer.io import PointCloud, open_cloud
from stratformer.io.reader import bounds_of
from stratformer.settings import require
from stratformer.survey.products.terrain import terrain_from
from stratformer.survey.products.tile import MARGIN, LabelledTile, classes_named

NO_DATA = -9999.0
_NEAR = 5.0  # metres; cells further from any point are empty
_MAX_CELLS = 50_000_000


class Rasters:
    """Arrays are [x, y], cover the file with its margin, and hold NaN where they have no value."""

    def __init__(self, tile: LabelledTile, neighbours: Sequence[Path], cell: float | None) -> None:
        self._tile = tile
        self._cell = cell = cell or max(1, round(1 / tile.metres))
        self._near = max(_NEAR / tile.metres / cell, 1.5)
        self._reach = max(MARGIN / tile.metres / cell, 4)
        ends = [end(chunk.xyz[:, :2], axis=0) for chunk, _ in tile.chunks() for end in (np.min, np.max)]
        if not ends:  # Only noise or withheld points, or none at all.
            ends = [end[:2] for end in bounds_of(tile.reader.chunks()) if np.isfinite(end).all()]
        self._is_nowhere = not ends
        corners = np.array(ends or [np.zeros(2)]) / cell
        low = np.floor(corners.min(axis=0))
        size = np.maximum(np.ceil(corners.max(axis=0)) - low, 1)
        margin = math.ceil(min(self._reach if neighbours else 2, 2000))
        require(
            (size + 2 * margin).prod() <= _MAX_CELLS,
            f"{tile.reader.path} covers {size[0]:,.0f} x {size[1]:,.0f} cells of {cell:g}, and the limit is "
            f"{_MAX_CELLS:,}. Give a larger --cell, cut the file into tiles, or remove its stray points.",
        )
        self._first, self._own = low - margin, (slice(margin, -margin),) * 2
        self._shape = tuple((size + 2 * margin).astype(int))
        self._ground = np.zeros((4, math.prod(self._shape)))  # count, and sums of x and y within the cell and of z
        self._top, self._crowns = np.full((2, math.prod(self._shape)), -np.inf)
        self._gather(None)
        for path in neighbours:
            self._gather(path)

    def _gather(self, path: Path | None) -> None:
        ground, vegetation = (classes_named(self._tile.classes, role) for role in ("ground", "vegetation"))
        with open_cloud(path) if path else nullcontext(self._tile.reader) as reader:
            # The program in which people corrected a neighbour may have dropped our fields.
            if reader.units != self._tile.reader.units or "pred_label" not in next(reader.chunks(1)).fields:
                return
            for chunk, labels in self._tile.chunks(reader):
                cells, within = np.divmod(chunk.xyz[:, :2] / self._cell, 1)
                cells -= self._first
                inside = ((cells >= 0) & (cells < self._shape)).all(axis=1)
                index = cells[inside].astype(np.int64) @ np.array([self._shape[1], 1])
                z, labels = chunk.xyz[inside, 2], labels[inside]
                on_ground, in_crown = np.isin(labels, ground), np.isin(labels, vegetation)
                np.maximum.at(self._top, index, z)
                np.maximum.at(self._crowns, index[in_crown], z[in_crown])
                for sums, values in zip(self._ground, (np.ones(len(z)), *within[inside].T, z), strict=True):
                    np.add.at(sums, index[on_ground], values[on_ground])

    @cached_property
    def terrain(self) -> np.ndarray:
        return terrain_from(self._ground.reshape(4, *self._shape), np.isfinite(self.surface), self._reach)

    @cached_property
    def surface(self) -> np.ndarray:
        return self._filled(self._top)

    @cached_property
    def canopy(self) -> np.ndarray:
        return (self._filled(self._crowns) - self.terrain).clip(min=0)

    @cached_property
    def _nearest(self) -> tuple[np.ndarray, np.ndarray]:
        empty = np.isinf(self._top).reshape(self._shape)
        distances, cells = ndimage.distance_transform_edt(empty, return_indices=True)
        return (distances <= self._near) & ~empty.all(), cells

    def _filled(self, values: np.ndarray) -> np.ndarray:
        """A cell without points takes the value of the nearest that has some."""
        near, cells = self._nearest
        return np.where(near, values.reshape(self._shape)[tuple(cells)], np.nan)

    def heights(self, xyz: np.ndarray) -> np.ndarray:
        """Returns float32 [n], above the interpolated terrain; NaN where there is none."""
        position = np.nan_to_num(xyz[:, :2] / self._cell - self._first - 0.5, nan=-9, posinf=-9, neginf=-9).T
        return (xyz[:, 2] - ndimage.map_coordinates(self.terrain, position, order=1, cval=np.nan)).astype(np.float32)

    def height_field(self, chunk: PointCloud, _rows: slice) -> dict[str, np.ndarray]:
        return {"height_above_ground": self.heights(chunk.xyz)}

    def write(self, name: str, path: Path) -> None:
        """Writes the file's own part of a raster as a Cloud-Optimised GeoTIFF."""
        import rasterio

        if self._is_nowhere:  # A raster at 0, 0 would stretch the survey's mosaic that far.
            return path.unlink(missing_ok=True)
        image = np.nan_to_num(getattr(self, name)[self._own].T[::-1], nan=NO_DATA).astype(np.float32)
        west, north = (self._first + self._own[0].start + [0, len(image)]) * self._cell
        crs = self._tile.reader.crs
        if crs is not None and name == "canopy":  # Its heights are not those of the vertical datum.
            crs = crs.to_2d()
        with rasterio.MemoryFile() as memory:
            with memory.open(
                driver="COG",
                width=image.shape[1],
                height=image.shape[0],
                count=1,
                dtype="float32",
                nodata=NO_DATA,
                crs=crs and crs.to_wkt(),
                transform=rasterio.Affine(self._cell, 0, west, 0, -self._cell, north),
                compress="deflate",
                predictor="yes",
                resampling="average",
            ) as raster:
                raster.write(image, 1)
                raster.set_band_description(1, name)
            with atomic_path(path) as partial:
                partial.write_bytes(memory.read())
