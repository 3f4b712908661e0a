"""Shaded terrain for the check page: a small picture of each tile, so that the gaps between tiles cost nothing."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stratformer.errors import InputError
from stratformer.io import open_cloud
from stratformer.viz.viewer import METRES_PER_DEGREE

if TYPE_CHECKING:
    from stratformer.survey.status import TileStatus

_ATLAS_SIDE, _LARGEST_SIDE = 1500, 256  # pixels
_MAX_POINTS_TO_READ = 100_000_000
_POINTS_PER_CELL = 6  # so that one of them is likely to lie on the ground


def shaded_tiles(tiles: Sequence[TileStatus]) -> tuple[np.ndarray, int, str]:
    """A uint8 picture with a square for each tile, row by row and 0 where nothing is known; their side; a caption."""
    columns = math.ceil(math.sqrt(len(tiles)))
    side = min(max(_ATLAS_SIDE // columns, 4), _LARGEST_SIDE)
    atlas = np.zeros((math.ceil(len(tiles) / columns) * side, columns * side), np.uint8)
    can_read = find_spec("rasterio") is not None
    rasters = [next((p for p in tile.products if p.name.endswith(".dtm.tif") and can_read), None) for tile in tiles]
    unread = sum(tile.summary.points for tile, tif in zip(tiles, rasters, strict=True) if tile.summary and not tif)
    for index, (tile, raster) in enumerate(zip(tiles, rasters, strict=True)):
        if not (tile.summary and tile.summary.bounds and (raster or unread <= _MAX_POINTS_TO_READ)):
            continue
        box = np.array(tile.summary.bounds)[:, :2]
        try:
            heights, scale = _from_raster(raster, side) if raster else _lowest_points(tile.output, box, side)
        except (InputError, OSError) as error:
            warnings.warn(f"The map has no terrain for {tile.output}. {error}", stacklevel=2)
            continue
        shade = _shaded(heights, np.maximum(box[1] - box[0], 1e-9) * scale / len(heights))
        top, left = (side * place for place in divmod(index, columns))
        nearest = np.arange(side) * len(shade) // side
        atlas[top : top + side, left : left + side] = shade[nearest][:, nearest]
    if unread > _MAX_POINTS_TO_READ:
        return atlas, side, "A survey of this size shows its terrain once it has been labelled with --terrain."
    return atlas, side, "With --terrain, the shading shows bare ground instead of the lowest points." if unread else ""


def _from_raster(path: Path, side: int) -> tuple[np.ndarray, float]:
    """Heights with north at the top, and their units per unit of x and y."""
    import rasterio

    # Or GDAL would list a folder of thousands of files for each one.
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"), rasterio.open(path) as raster:
        side = max(min(side, *raster.shape), 2)
        heights = raster.read(1, out_shape=(side, side), masked=True).astype(np.float64).filled(np.nan)
        return heights, METRES_PER_DEGREE if raster.crs and raster.crs.is_geographic else 1.0


def _lowest_points(path: Path, box: np.ndarray, side: int) -> tuple[np.ndarray, float]:
    with open_cloud(path) as reader:
        side = max(min(side, math.isqrt(reader.num_points // _POINTS_PER_CELL)), 2)
        lowest = np.full(side * side, np.inf)
        for chunk in reader.chunks():
            xyz = chunk.xyz[np.isfinite(chunk.xyz).all(axis=1)]
            within = (xyz[:, :2] - box[0]) / np.maximum(box[1] - box[0], 1e-9)
            column, row = (within * side).clip(0, side - 1).astype(int).T
            np.minimum.at(lowest, (side - 1 - row) * side + column, xyz[:, 2])
        scale = METRES_PER_DEGREE if reader.units and reader.units.kind == "geographic" else 1.0
    return np.where(np.isfinite(lowest), lowest, np.nan).reshape(side, side), scale


def _shaded(heights: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """Lit from the north-west, as maps are."""
    southward, eastward = np.nan_to_num(np.gradient(heights, cell[1], cell[0]))
    light = (0.5 * eastward + 0.5 * southward + math.sqrt(0.5)) / np.sqrt(1 + eastward**2 + southward**2)
    return np.where(np.isnan(heights), 0, 1 + 254 * light.clip(0, 1)).astype(np.uint8)
