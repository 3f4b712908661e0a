"""Reads other files to learn where they lie, and to borrow a scene's margin from them."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stratformer.data.frames import Glimpse
from stratformer.data.points import Points
from stratformer.data.preprocessing import Preprocessing
from stratformer.errors import InputError
from stratformer.inference.margins import CELL_VOXELS, TOUCHING_CELLS, Ground, find_margin, without_rivals
from stratformer.inference.tiles.blocks import SpooledScene
from stratformer.inference.tiles.spool import ROWS_PER_PAGE
from stratformer.io import open_cloud
from stratformer.io.reader import bounds_of

_FARTHEST_CELLS = 2**24
_LARGEST = 1e12  # coordinate that a header may state


class Footprint(NamedTuple):
    """A file's number of points, and a box (x, y, x, y) that meets the box of every file that they may touch.

    It `is_stated` if it comes from the header, not from the points.
    """

    points: int
    box: tuple[float, float, float, float] | None
    is_stated: bool = False


class Neighbours:
    """Everything is in the model's frame."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self.cell = CELL_VOXELS * preprocessing.voxel_size
        self._extents: dict[Path, tuple[tuple[int, int], np.ndarray]] = {}  # [2, 3], and the version measured

    def footprint(self, path: Path, columns: Any, by_header: bool) -> Footprint:
        """From the coordinates, or `by_header` from the header's box if it has one."""
        glimpse, boxes = Glimpse(), []
        with open_cloud(path, columns=columns) as reader:
            frame = self._preprocessing.frame(reader, str(path))
            box: Any = None if reader.stated_bounds is None else np.sort(reader.stated_bounds, axis=0)
            if is_stated := by_header and reader.num_points > 0 and box is not None and abs(box).max() < _LARGEST:
                sample = _corners(box)
            else:
                for chunk in reader.chunks(ROWS_PER_PAGE):
                    boxes.append(bounds_of([chunk]))
                    glimpse.add(chunk.xyz)
                reader.check_bounds(box := _union(boxes))
                sample = glimpse.xyz[np.isfinite(glimpse.xyz).all(axis=1)]
        if not len(sample):
            return Footprint(0, None)
        if frame is not None:
            sample, corners = sample @ frame.T, _corners(box) @ frame.T
            box = np.stack([corners.min(axis=0), corners.max(axis=0)])
        # A few strays must not make a tile the neighbour of a whole survey.
        low, high = np.sort(sample[:, :2], axis=0)[[len(sample) // 200, -1 - len(sample) // 200]]
        box = box[:, :2].clip(low - (high - low) / 2, high + (high - low) / 2)
        gap = TOUCHING_CELLS * max(self.cell, 4 * np.sqrt(np.prod(high - low) / reader.num_points))
        box = (*(box[0] - gap / 2).tolist(), *(box[1] + gap / 2).tolist())
        return Footprint(reader.num_points, box, bool(is_stated))

    def lend(self, scene: SpooledScene, ground: Ground, paths: Iterable[Path], columns: Any) -> list[str]:
        """Add margins to the scene that covers `ground`, and return the files that gave them."""
        ground.coarsen()
        margins = []
        for path in paths:
            try:
                version, (low, high) = self._extents.get(path, (None, (scene.low, scene.high)))
                if version != _version(path) or np.maximum(low - scene.high, scene.low - high)[:2].max() <= scene.reach:
                    margins.append(find_margin(str(path), ground, self._read(path, columns), scene.reach))
            except (InputError, OSError) as error:  # One bad file must not fail all of its neighbours.
                warnings.warn(f"No margin is borrowed from {path}. {error}", stacklevel=1)
        chosen = without_rivals(ground, [margin for margin in margins if margin], Path(scene.name).parent)
        boxes = np.stack([(scene.low, scene.high), *(self._extents[Path(margin.name)][1] for margin in chosen)])
        # What a network says of a point depends on its whole tile. Files that all touch each other can agree on the
        # tiles of the uncut scan, if each sees it all. In a larger survey, only the corners pay for that.
        gap = (boxes[:, 0].max(axis=0) - boxes[:, 1].min(axis=0))[:2].max()
        wholly = len(boxes) <= 4 and gap <= TOUCHING_CELLS * ground.cell
        far = _FARTHEST_CELLS * self.cell  # A stray beyond that would cost float64 its precision.
        low, high = _union(list(boxes)).clip(scene.low - far, scene.high + far)
        scene.widen(low, high, wholly)
        for margin in chosen:
            again = (ground.around(points, np.inf) for points in self._read(Path(margin.name), columns))
            for points in again if wholly and not margin.is_whole else [margin.points]:
                scene.borrow(points)
        return [margin.name for margin in chosen]

    def _read(self, path: Path, columns: Any) -> Iterator[Points]:
        version, stored, usable = _version(path), [], [np.array([[np.inf] * 3, [-np.inf] * 3])]
        with open_cloud(path, columns=columns) as reader:
            for chunk in reader.chunks(ROWS_PER_PAGE):
                points = self._preprocessing.select(chunk, str(path))
                stored.append(bounds_of([chunk]))
                if len(points):
                    usable.append(np.stack(points.bounds()))
                    yield points
            reader.check_bounds(_union(stored))
        self._extents[path] = version, _union(usable)


def _corners(box: np.ndarray) -> np.ndarray:
    return np.array(list(itertools.product(*box.T.tolist())))


def _union(boxes: list[np.ndarray]) -> np.ndarray:
    return np.stack([np.min(boxes, axis=0)[0], np.max(boxes, axis=0)[1]])


def _version(path: Path) -> tuple[int, int]:
    facts = path.stat()
    return facts.st_ino, facts.st_ctime_ns
