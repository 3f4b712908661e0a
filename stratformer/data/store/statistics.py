"""Figures that describe scans: what one pass over a scene finds, and how densely its points lie."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

from stratformer.data.classes import ClassMap
from stratformer.data.content import ContentHash
from stratformer.data.frames import Glimpse, find_side
from stratformer.data.points import Points
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.sources.scenes import Scene

CHUNK_POINTS = 1_000_000
_PATCHES = 8
_PATCH_POINTS = 1024
_LANDMARKS_PER_CHUNK = 8


def point_spacing(xyz: np.ndarray) -> float:
    """The median distance from a point to its nearest distinct neighbour, or 0 if all points coincide.

    ``xyz`` [n, 3] must be finite and at full density: a whole scene or a connected part of one, not a random sample.
    Large clouds are measured on a few compact patches.
    """
    patches = [xyz]
    if len(xyz) > _PATCHES * _PATCH_POINTS:
        centres = xyz[np.random.default_rng(0).integers(len(xyz), size=_PATCHES)]
        patches = [xyz[nearest_rows(xyz, centre, _PATCH_POINTS)] for centre in centres]
    distinct = [np.unique(patch, axis=0) for patch in patches]
    distances = [cKDTree(patch).query(patch, k=2)[0][:, 1] for patch in distinct if len(patch) > 1]
    return float(np.median(np.concatenate(distances))) if distances else 0.0


def nearest_rows(xyz: np.ndarray, centre: np.ndarray, count: int, column: bool = False) -> np.ndarray:
    """The rows, in rising order, of the ``count`` points in the smallest sphere or square column around ``centre``."""
    if count >= len(xyz):
        return np.arange(len(xyz))
    if column:
        distances = np.maximum(np.abs(xyz[:, 0] - centre[0]), np.abs(xyz[:, 1] - centre[1]))
    else:
        distances = np.add.reduce([(xyz[:, axis] - centre[axis]) ** 2 for axis in range(3)])
    return np.sort(np.argpartition(distances, count)[:count])


@dataclass
class Survey:
    """What one pass over a scene found. Coordinates have z up, and all values are plain, for JSON.

    Attributes:
        rows: Rows in the file.
        points: Usable ones among them.
        label_counts: Usable points per class. Empty if labels were not read.
        low, high: Per attribute and for "xyz", the least and the greatest value of each channel.
        landmarks: A few of the points, spread over the rows.
        content, sketch: See `ContentHash`.
        side: The fields of a `Side`, if the scene seems to lie on one.
        has_no_data: Whether the file declares a no-data value.
    """

    rows: int = 0
    points: int = 0
    label_counts: list[int] = field(default_factory=list)
    low: dict[str, list[float]] = field(default_factory=dict)
    high: dict[str, list[float]] = field(default_factory=dict)
    landmarks: list[list[float]] = field(default_factory=list)
    content: str = ""
    sketch: list[int] = field(default_factory=list)
    side: list[Any] | None = None
    has_no_data: bool = False

    def read(self, scene: Scene, preprocessing: Preprocessing, classes: ClassMap | None) -> Iterator[Points]:
        """Yields the scene's usable points chunk by chunk, and takes note of them."""
        content, glimpse = ContentHash(), Glimpse()
        chunks = (chunk for chunk in scene.chunks(CHUNK_POINTS) if len(chunk))
        for points, chunk in preprocessing.read(chunks, scene.location, classes and classes.for_scene(scene.name)):
            self.rows += len(chunk)
            self.has_no_data |= bool(chunk.no_data)
            content.add(chunk.xyz)
            glimpse.add(points.xyz)
            if len(points):
                self._note(points, 0 if classes is None else len(classes))
                yield points
        side = find_side(glimpse.xyz)
        self.content, self.sketch, self.side = content.digest, content.sketch.tolist(), list(side) if side else None

    @property
    def extent(self) -> np.ndarray:
        return np.subtract(self.high["xyz"], self.low["xyz"])

    def _note(self, points: Points, num_classes: int) -> None:
        self.points += len(points)
        if points.labels is not None:
            counts = np.bincount(points.labels[points.labels >= 0], minlength=num_classes)
            self.label_counts = (counts + (self.label_counts or 0)).tolist()
        for name, values in {"xyz": points.xyz, **points.attributes}.items():
            low, high = [axis.min() for axis in values.T], [axis.max() for axis in values.T]
            self.low[name] = np.minimum(low, self.low.get(name, low)).tolist()
            self.high[name] = np.maximum(high, self.high.get(name, high)).tolist()
        spread = np.random.default_rng(self.rows).integers(len(points), size=_LANDMARKS_PER_CHUNK)
        self.landmarks += points.xyz[spread].tolist()
