"""KITTI .bin: little-endian float32 x, y, z and intensity, with no header."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stratformer.errors import InputError
from stratformer.io import records
from stratformer.io.columns import Columns, coordinate_names, given_names
from stratformer.io.reader import CloudReader
from stratformer.structures.cloud import PointCloud, field_key

_OTHER_LAYOUT = "For another layout, name its float32 columns: --columns 'x y z intensity ring', or columns= in Python."


class KittiReader(CloudReader):
    def __init__(self, path: Path, columns: Columns = None) -> None:
        super().__init__(path)
        names = given_names(columns) or ["x", "y", "z", "intensity"]
        self._xyz_names = coordinate_names(names) or ()
        self._dtype = np.dtype([(name, "<f4") for name in names])
        self.num_points, rest = divmod(path.stat().st_size, self._dtype.itemsize)
        if rest:
            raise InputError(
                f"its size is no multiple of {self._dtype.itemsize} bytes, so it is truncated or does not hold "
                f"float32 {' '.join(names)}. {_OTHER_LAYOUT}"
            )
        if columns is None:
            self._check_layout()

    def _check_layout(self) -> None:
        """Other layouts (nuScenes has five columns) put coordinates where the intensity should be."""
        intensity = records.read_binary(self.path, 0, self._dtype, slice(0, min(self.num_points, 10_000)))["intensity"]
        with np.errstate(invalid="ignore"):
            if ((intensity < 0) | (intensity > 65535)).mean() > 0.05:
                raise InputError(f"its fourth column is not like an intensity, so it is not KITTI's. {_OTHER_LAYOUT}")

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        for rows in self._spans(size):
            yield self._from_columns(records.columns_of(records.read_binary(self.path, 0, self._dtype, rows)))


def write_kitti(stream: BinaryIO, _source: CloudReader, chunks: Iterator[PointCloud]) -> None:
    """Refuses what the format would lose."""
    for chunk in chunks:
        others = [name for name in chunk.fields if field_key(name) != "intensity"]
        if others or not len(chunk):
            raise InputError(f"KITTI .bin cannot hold {', '.join(others) or 'an empty cloud'}. Write .ply.")
        if (
            abs(records.cast(chunk.xyz, np.float32) - np.where(np.isfinite(chunk.xyz), chunk.xyz, np.nan)) > 1e-4
        ).any():
            raise InputError("KITTI .bin holds float32, which would round these coordinates. Write .ply.")
        intensity = records.numeric("intensity", chunk.fields.get("intensity", np.zeros(len(chunk))))
        stream.write(np.column_stack([chunk.xyz, intensity]).astype("<f4").tobytes())
