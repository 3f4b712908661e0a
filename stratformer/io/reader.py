"""What the readers of all formats have in common."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from stratformer.errors import InputError
from stratformer.structures.cloud import Fields, PointCloud, colour_scale_of

CHUNK_POINTS = 1_000_000


class CloudReader:
    """A point-cloud file whose header has been checked. It holds no open handle, so it needs no closing.

    Attributes:
        path: the file.
        num_points: its number of rows, non-finite ones included.
    """

    num_points: int

    def __init__(self, path: Path) -> None:
        self.path = path
        # How the file names and stores its coordinates, so that a copy can do the same.
        self._xyz_names: Sequence[str] = ("x", "y", "z")
        self._xyz_dtype: np.dtype = np.dtype(np.float64)
        self._colour_scale: float | None = None

    def chunks(self, size: int = CHUNK_POINTS) -> Iterator[PointCloud]:
        """The rows in file order, at most `size` at a time. An empty file gives one empty chunk."""
        if size < 1:
            raise InputError(f"A chunk must hold at least one point, not {size}.")
        with naming_file(self.path):
            yield from self._chunks(size)

    def read(self) -> PointCloud:
        """All rows at once."""
        cloud = PointCloud.concatenate(self.chunks())
        return PointCloud(cloud.xyz, cloud.fields, header=cloud.header)

    def bounds(self) -> np.ndarray:
        """[2, 3] minimum and maximum of the finite points; +inf and -inf if there are none. LAS headers state it."""
        low, high = np.full(3, np.inf), np.full(3, -np.inf)
        for chunk in self.chunks():
            xyz = chunk.xyz[np.isfinite(chunk.xyz).all(axis=1)]
            low = np.minimum(low, xyz.min(axis=0, initial=np.inf))
            high = np.maximum(high, xyz.max(axis=0, initial=-np.inf))
        return np.stack([low, high])

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        raise NotImplementedError

    def _extras(self) -> list[str]:
        """What the file holds beside its points that only a copy in the same format keeps."""
        return []

    def _find_colour_scale(self) -> float:
        if self._colour_scale is None:
            self._colour_scale = colour_scale_of(chunk.fields for chunk in self.chunks(100_000))
        return self._colour_scale

    def _spans(self, size: int) -> Iterator[slice]:
        for start in range(0, max(self.num_points, 1), size):
            yield slice(start, min(start + size, self.num_points))

    def _from_columns(self, columns: Mapping[str, np.ndarray]) -> PointCloud:
        """A chunk from named columns, three of which are the coordinates."""
        fields = Fields(columns)
        names = [name for name in map(fields.spelling, self._xyz_names) if name is not None]
        if len(names) < 3 or any(fields[name].ndim != 1 or fields[name].dtype.kind not in "uif" for name in names):
            raise InputError(f"it needs one number each for x, y and z; its fields are {', '.join(fields) or 'none'}.")
        with np.errstate(invalid="ignore"):
            xyz = np.stack([fields.pop(name) for name in names], axis=1)
        self._xyz_dtype = xyz.dtype
        return PointCloud(xyz, fields, colour_scale=self._find_colour_scale)


class MemoryReader(CloudReader):
    """Serves a cloud that is in memory: one to be written, or a file of a format that is read whole."""

    def __init__(self, path: Path, cloud: PointCloud | None = None) -> None:
        super().__init__(path)
        if cloud is not None:
            self._hold(cloud)

    def _hold(self, cloud: PointCloud) -> None:
        self._cloud, self.num_points = cloud, len(cloud)

    def _hold_columns(self, columns: Mapping[str, np.ndarray]) -> None:
        cloud = self._from_columns(columns)
        self._hold(PointCloud(cloud.xyz, cloud.fields))

    def read(self) -> PointCloud:
        return self._cloud.with_fields(self._cloud.fields)

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        return map(self._cloud.select, self._spans(size))


@contextmanager
def naming_file(path: Path, verb: str = "read") -> Iterator[None]:
    """Puts the file's name before the message of an InputError, so that parsers need not know it."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(("Cannot read ", "Cannot write ")):
            raise
        raise InputError(f"Cannot {verb} {path}: {error}") from error


def truncated(promised: str, held: str) -> InputError:
    return InputError(
        f"it is truncated or its header is wrong: the header promises {promised}, but the file holds {held}. "
        "Copy or export it again."
    )


def warn_of_unlisted_points(path: Path, listed: int) -> None:
    """For a file that is longer than its header says. That may be padding, so it is read all the same."""
    warnings.warn(
        f"{path} goes on after the {listed:,} points that its header lists, and the rest is not read. "
        "If its writer was interrupted, export it again.",
        stacklevel=2,
    )
