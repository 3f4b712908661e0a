"""KITTI .bin: little-endian float32 x, y, z and intensity, with no header."""

import math
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from stratformer.errors import InputError
from stratformer.io import records
from stratformer.io.columns import Columns, coordinate_names, given_names
from stratformer.io.reader import CloudReader
from stratformer.io.source import SourceFile
from stratformer.structures.cloud import PointCloud, field_key

_OTHER_LAYOUT = "For another layout, name its float32 columns: --columns 'x y z intensity ring', or columns= in Python."
_OTHER_WIDTHS = (3, *range(5, 17))


class KittiReader(CloudReader):
    def __init__(self, file: SourceFile, columns: Columns = None) -> None:
        super().__init__(file)
        names = given_names(columns) or ["x", "y", "z", "intensity"]
        self._xyz_names = coordinate_names(names) or ()
        self._dtype = np.dtype([(name, "<f4") for name in names])
        self.num_points, rest = divmod(file.size, self._dtype.itemsize)
        if rest:
            raise InputError(
                f"its size is no multiple of {self._dtype.itemsize} bytes, so it is truncated or does not hold "
                f"float32 {' '.join(names)}. {_OTHER_LAYOUT}"
            )
        if columns is None:
            self._check_layout()

    def _check_layout(self) -> None:
        """Nothing in the file gives its width, but in a wrong one each column mixes several quantities."""
        values = np.frombuffer(self.file.read(0, 2_000 * self._dtype.itemsize * 3), "<f4")
        with np.errstate(invalid="ignore"):
            if not ((values[3::4] < 0) | (values[3::4] > 65535)).mean() <= 0.05:
                raise InputError(f"its layout is doubtful: the fourth column is not like an intensity. {_OTHER_LAYOUT}")
        widths = [width for width in _OTHER_WIDTHS if self.file.size % (4 * width) == 0]
        if likelier := [width for width in widths if _repeats_every(width, values)]:
            raise InputError(f"its layout is doubtful: it seems to have {likelier[0]} columns, not 4. {_OTHER_LAYOUT}")

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        for rows in self._spans(size):
            yield self._from_columns(records.columns_of(records.read_binary(self.file, 0, self._dtype, rows)))


def _repeats_every(width: int, values: np.ndarray) -> bool:
    """Whether the rows of four differ by their place in a cycle that rows of `width` would cause.

    That is an analysis of variance on ranks. Lasers that fire in turn give a true KITTI file such a cycle too, but
    mostly in z. So it must show in x and y, and the other width must explain the values better than four does.
    """
    ranks = np.unique(values.view("<i4"), return_inverse=True)[1].astype(np.float64)
    cycle = math.lcm(4, width)
    table = ranks[: len(ranks) // cycle * cycle].reshape(-1, cycle)
    if len(table) < 4:
        return False
    within = table.var(axis=0).reshape(-1, 4).mean(axis=0)
    by_four, by_width = table.reshape(-1, 4).var(axis=0), table.reshape(-1, width).var(axis=0)
    least = 5 / len(table) + (0.01 if width % 4 else 1.0)  # the first term is well above chance
    shows = by_four[:2].sum() > (1 + least) * within[:2].sum()
    return bool(shows and by_width.mean() < (by_four.mean() + within.mean()) / 2)


def write_kitti(stream: BinaryIO, _source: CloudReader, chunks: Iterator[PointCloud]) -> None:
    """Refuses what the format would lose."""
    for chunk in chunks:
        others = [name for name in chunk.fields if field_key(name) != "intensity"]
        if others or not len(chunk):
            raise InputError(f"KITTI .bin cannot hold {', '.join(others) or 'an empty cloud'}. Write .ply.")
        finite = np.where(np.isfinite(chunk.xyz), chunk.xyz, np.nan)
        if (abs(records.cast(finite, np.float32) - finite) > 1e-4).any():
            raise InputError("KITTI .bin holds float32, which would round these coordinates. Write .ply.")
        intensity = records.numeric("intensity", chunk.fields.get("intensity", np.zeros(len(chunk))))
        stream.write(np.column_stack([chunk.xyz, intensity]).astype("<f4").tobytes())
