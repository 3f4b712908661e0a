"""One streamed pass over a file: its fields, labels, extent and the shape of a patch of it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stratformer.data.content import ContentHash
from stratformer.data.fields import whole_numbers
from stratformer.data.frames import Glimpse, require_map_coordinates, unit_factors
from stratformer.data.inspection.shape import Shape, measure_shape
from stratformer.errors import InputError
from stratformer.io import PointCloud, open_cloud
from stratformer.structures.cloud import field_key

MAX_CODES = 1000
_PATCH_POINTS = 60_000
_SKETCH = 2048  # shows a strip of half a percent
_GEOREFERENCED = 50_000  # coordinates beyond this, and far beyond the scan's own size, come from a map projection


@dataclass
class Labels:
    """A field that holds class codes.

    Attributes:
        counts: points per code. NaN and no-data count as -1.
        members: per code, the points with an instance id.
        ids: per code, a few of its distinct instance ids.
    """

    counts: Counter[int] = field(default_factory=Counter)
    members: Counter[int] = field(default_factory=Counter)
    ids: defaultdict[int, set[float]] = field(default_factory=lambda: defaultdict(set))

    def add(self, codes: np.ndarray | None, instances: np.ndarray | None) -> bool:
        """Counts a chunk. False if its values cannot be class codes."""
        if codes is None:
            return False
        distinct, counts = np.unique(codes, return_counts=True)
        if len(distinct) > MAX_CODES:
            return False
        for code, count in zip(distinct.tolist(), counts.tolist(), strict=True):
            self.counts[code] += count
            if instances is not None and len(ids := instances[(codes == code) & (instances >= 0)]):
                self.members[code] += len(ids)
                self.ids[code] |= {ids.min().item(), ids.max().item()}
        return True


@dataclass(eq=False)
class FileSummary:
    """What a file holds. Fields are keyed by `field_key`; "colour" stands for colour in any form.

    Attributes:
        name: the path below the inspected folder.
        rows, points: all rows, and those with finite coordinates.
        spellings: each field's name in the file.
        ranges: the least and greatest finite value of each numeric field.
        labels: the candidate label fields; None for one that does not hold codes.
    """

    name: str
    rows: int = 0
    points: int = 0
    low: np.ndarray = field(default_factory=lambda: np.full(3, np.inf))
    high: np.ndarray = field(default_factory=lambda: np.full(3, -np.inf))
    spellings: dict[str, str] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    labels: dict[str, Labels | None] = field(default_factory=dict)
    instance_field: str | None = None
    shape: Shape = field(default_factory=Shape)
    content: ContentHash = field(default_factory=lambda: ContentHash(_SKETCH))

    @property
    def is_georeferenced(self) -> bool:
        return bool(abs(self.low[:2]).max() > max(_GEOREFERENCED, 10 * (self.high - self.low).max()))

    def varies(self, name: str) -> bool:
        low, high = self.ranges.get(field_key(name), (0, 0))
        return low < high

    def add(self, chunk: PointCloud, label_fields: Sequence[str], instance_fields: Sequence[str]) -> None:
        """Takes note of a chunk of finite points."""
        self.points += len(chunk)
        self.low = np.minimum(self.low, [axis.min() for axis in chunk.xyz.T])
        self.high = np.maximum(self.high, [axis.max() for axis in chunk.xyz.T])
        self.spellings = {field_key(name): name for name in chunk.fields}
        for name, values in chunk.fields.items():
            if values.dtype.kind in "buif":
                self._widen(field_key(name), values[~chunk.missing(name)] if name in chunk.no_data else values)
        if chunk.has_colour:
            self._widen("colour", chunk.colour().sum(axis=1))
        found = ((name, ids) for name in instance_fields if (ids := _whole(chunk, name)) is not None)
        name, ids = next(found, ("", None))
        self.instance_field = chunk.fields.spelling(name) if name else None
        for name in label_fields:
            labels = self.labels.setdefault(name, Labels()) if name in chunk.fields else None
            if labels is not None and not labels.add(_whole(chunk, name), ids):
                self.labels[name] = None

    def _widen(self, key: str, values: np.ndarray) -> None:
        values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        if values.size:
            low, high = self.ranges.get(key, (np.inf, -np.inf))
            self.ranges[key] = min(low, float(values.min())), max(high, float(values.max()))


def _whole(chunk: PointCloud, name: str) -> np.ndarray | None:
    try:
        return whole_numbers(chunk, name, "") if name in chunk.fields else None
    except InputError:
        return None


def summarise(
    root: Path,
    path: Path,
    label_fields: Sequence[str],
    instance_fields: Sequence[str],
    columns: str | None,
    unit: float,
) -> FileSummary:
    """Lengths are in units of `unit` metres, if the file has a CRS."""
    summary, patch, sample = FileSummary(path.relative_to(root).as_posix()), _Patch(), Glimpse()
    with open_cloud(path, columns=columns) as reader:
        factors = unit_factors(reader, unit, None, str(path))
        for chunk in reader.chunks():
            summary.rows += len(chunk)
            summary.content.add(chunk.xyz)
            points = chunk.with_xyz(chunk.xyz * factors).select(np.flatnonzero(np.isfinite(chunk.xyz).all(axis=1)))
            if len(points):
                summary.add(points, label_fields, instance_fields)
                patch.add(points.xyz)
                sample.add(points.xyz)
    require_map_coordinates(sample.xyz, str(path))
    if summary.points:
        summary.shape = measure_shape(patch.xyz, sample.xyz)
    return summary


class _Patch:
    """The points nearest to one in the middle of the first chunk: a part of the file at its full density."""

    def __init__(self) -> None:
        self.xyz = np.empty((0, 3))
        self._reach = np.inf

    def add(self, xyz: np.ndarray) -> None:
        if not len(self.xyz):
            some = xyz[:: len(xyz) // 10_000 + 1]
            self._centre = some[np.argmin(_squared_lengths(some - np.median(some, axis=0)))]
        self.xyz = np.concatenate([self.xyz, xyz[_squared_lengths(xyz - self._centre) <= self._reach]])
        if len(self.xyz) > _PATCH_POINTS:
            distances = _squared_lengths(self.xyz - self._centre)
            nearest = np.argpartition(distances, _PATCH_POINTS)[:_PATCH_POINTS]
            self.xyz, self._reach = self.xyz[nearest], distances[nearest].max()


def _squared_lengths(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors)
