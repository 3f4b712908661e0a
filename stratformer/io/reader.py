"""What the readers of all formats have in common."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Self

from stratformer.errors import InputError
from stratformer.io.source import SourceFile
from stratformer.structures.cloud import LEAST_FILLER_ROWS, Fields, PointCloud, Units, colour_scale_of

CHUNK_POINTS = 500_000
SCAN_POINTS = 100_000  # for passes that mostly find their answer at the start


class CloudReader:
    """A point-cloud file whose header has been checked. All passes read the one file that was opened.

    Attributes:
        path: the file.
        num_points: its number of rows, non-finite ones included.
        no_data: the value that stands for "nothing here", for each field that declares one.
        comments: its free text, which copies carry where they can.
        stated_bounds: [2, 3], the box in its header if it has one. It may be stale; `bounds` asks the points.
        note: what `copy_cloud` was given as a note when it wrote this LAS file.
    """

    num_points: int
    stated_bounds: np.ndarray | None = None
    note: str | None = None
    header: Any = None

    def __init__(self, file: SourceFile) -> None:
        self.file, self.path = file, file.path
        self.no_data: dict[str, Any] = {}
        self.comments: list[str] = []
        # How the file names and stores its coordinates, so that a copy can do the same.
        self._xyz_names: Sequence[str] = ("x", "y", "z")
        self._xyz_dtype: np.dtype = np.dtype(np.float64)
        self._colour_scale: float | None = None
        self._least_filler_rows: float = LEAST_FILLER_ROWS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def check_unchanged(self) -> None:
        """Raises if the file has been edited, replaced or removed since it was opened."""
        with naming_file(self.path):
            self.file.check_unchanged()

    def check_copyable(self, destination: Path) -> None:
        """Raises if a copy could not be whole, so that a caller can learn it before any work."""
        check_name(destination)
        with naming_file(self.path):
            goes_on = self._goes_on()
        if goes_on:
            raise InputError(
                f"Cannot write {destination}: {self.path} goes on after the {self.num_points:,} points that its header "
                "lists, and a copy would lose the rest. Correct the count (LAS: lasinfo -repair), or export it again."
            )

    @cached_property
    def crs(self) -> Any:
        """The pyproj CRS, or None."""
        try:
            return self._read_crs()
        except InputError as error:
            warnings.warn(f"The units of {self.path} are unknown: {error}", stacklevel=2)
            return None

    @property
    def units(self) -> Units | None:
        return Units.of(self.crs)

    def chunks(self, size: int = CHUNK_POINTS) -> Iterator[PointCloud]:
        """The rows in file order, at most `size` at a time. An empty file gives one empty chunk."""
        return map(self.without_filler, self.stored_chunks(size))

    def stored_chunks(self, size: int = CHUNK_POINTS) -> Iterator[PointCloud]:
        """As `chunks`, but filler rows keep their coordinates."""
        if size < 1:
            raise InputError(f"A chunk must hold at least one point, not {size}.")
        return self.guarded(self._chunks(size))

    def guarded(self, parts: Iterable[Any]) -> Iterator[Any]:
        """Parts of the file. Errors name it, and an edit is reported as such, not as the damage that it looks like."""
        with naming_file(self.path):
            try:
                for part in parts:
                    self.file.check_unedited()
                    yield part
            except Exception:
                self.file.check_unedited()
                raise

    def without_filler(self, chunk: PointCloud) -> PointCloud:
        """With NaN for the rows that a scanner wrote at its own position, where it had no return."""
        at_origin = self._at_origin(chunk)
        if at_origin.any() and (at_origin.sum() >= self._least_filler_rows or self._has_filler):
            return chunk.with_xyz(np.where(at_origin[:, None], np.nan, chunk.xyz))
        return chunk

    def read(self) -> PointCloud:
        """All rows at once."""
        cloud = PointCloud.concatenate(self.chunks())
        cloud._colour_scale = self._colour_scale  # so that it does not keep the file open
        return cloud

    def bounds(self) -> np.ndarray:
        """[2, 3] minimum and maximum of the finite points; +inf and -inf if there are none."""
        box = bounds_of(self.chunks())
        self.check_bounds(box)
        return box

    def check_bounds(self, box: np.ndarray) -> None:
        """Warns if the header states another box than this one [2, 3], which is that of the points."""
        if self.stated_bounds is not None and np.isfinite(box).all():
            slack = 0.01 * (box[1] - box[0]) + abs(self.header.scales)
            if not (abs(self.stated_bounds - box) <= slack)[:, :2].all():
                warnings.warn(f"The box in the header of {self.path} is wrong, so its points decide.", stacklevel=2)

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        raise NotImplementedError

    def _read_crs(self) -> Any:
        return None

    def _goes_on(self) -> bool:
        """Whether data follows the points that the header lists."""
        return False

    def _extras(self) -> list[str]:
        """What the file holds beside its points that only a copy in the same format keeps."""
        return []

    def _at_origin(self, chunk: PointCloud) -> np.ndarray:
        x, y, z = chunk.xyz.T
        return (x == 0) & (y == 0) & (z == 0)

    @cached_property
    def _has_filler(self) -> bool:
        counts = (self._at_origin(chunk).sum() for chunk in self.stored_chunks(SCAN_POINTS))
        return self._least_filler_rows <= self.num_points and sum(counts) >= self._least_filler_rows

    def _find_colour_scale(self) -> float:
        if self._colour_scale is None:
            self._colour_scale = colour_scale_of(chunk.fields for chunk in self.stored_chunks(SCAN_POINTS))
        return self._colour_scale

    def _spans(self, size: int) -> Iterator[slice]:
        for start in range(0, max(self.num_points, 1), size):
            yield slice(start, min(start + size, self.num_points))

    def _chunk(self, xyz: np.ndarray, fields: Mapping[str, np.ndarray]) -> PointCloud:
        scale = self._find_colour_scale
        return PointCloud(xyz, fields, colour_scale=scale, crs=self.crs, no_data=self.no_data, header=self.header)

    def _from_columns(self, columns: Mapping[str, np.ndarray]) -> PointCloud:
        """A chunk from named columns, three of which are the coordinates."""
        fields = Fields(columns)
        names = [name for name in map(fields.spelling, self._xyz_names) if name is not None]
        if len(names) < 3 or any(fields[name].ndim != 1 or fields[name].dtype.kind not in "uif" for name in names):
            raise InputError(f"it needs one number each for x, y and z; its fields are {', '.join(fields) or 'none'}.")
        with np.errstate(invalid="ignore"):
            xyz = np.stack([fields.pop(name) for name in names], axis=1)
        self._xyz_dtype = xyz.dtype
        return self._chunk(xyz, fields)


class MemoryReader(CloudReader):
    """Serves a cloud that is in memory: one to be written, or a file of a format that is read whole."""

    @classmethod
    def of(cls, cloud: PointCloud, name: Path) -> MemoryReader:
        reader = cls(SourceFile(name))
        reader.hold(cloud)
        return reader

    def hold(self, cloud: PointCloud) -> None:
        self._cloud, self.num_points = cloud, len(cloud)
        self.crs, self.no_data, self.header = cloud.crs, cloud.no_data, cloud.header

    def _hold_columns(self, columns: Mapping[str, np.ndarray]) -> None:
        cloud = self._from_columns(columns)
        cloud._colour_scale = None
        self.hold(cloud)

    def read(self) -> PointCloud:
        return self.without_filler(self._cloud.with_fields(self._cloud.fields))

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        return map(self._cloud.select, self._spans(size))


def bounds_of(chunks: Iterable[PointCloud]) -> np.ndarray:
    low, high = np.full(3, np.inf), np.full(3, -np.inf)
    for chunk in chunks:
        finite = np.isfinite(chunk.xyz)
        axes = (chunk.xyz if finite.all() else chunk.xyz[finite.all(axis=1)]).T
        low = np.minimum(low, [axis.min(initial=np.inf) for axis in axes])
        high = np.maximum(high, [axis.max(initial=-np.inf) for axis in axes])
    return np.stack([low, high])


def check_name(destination: Path) -> None:
    if destination.name.lower().endswith(".copc.laz"):
        raise InputError(f"Cannot write {destination}: it would be plain LAZ, not COPC. Leave '.copc' out of its name.")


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
    """For a file that is longer than its header says. It can be read all the same, but not copied."""
    warnings.warn(
        f"{path} goes on after the {listed:,} points that its header lists, and the rest is not read. "
        "If its writer was interrupted, export it again.",
        stacklevel=2,
    )
