"""A prepared training scene, from which the surroundings of a point are read without touching the rest."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from stratformer._files import NPY_LOCK
from stratformer.data.points import Points
from stratformer.data.store.preparation import BLOCKS_FILE, POINTS_FILE, from_records, read_survey
from stratformer.errors import InputError

# Distant points only tell where the ground is, for which a few suffice.
_OUTER_STRIDE = 8


class PreparedScene:
    """The index of a folder written by ``write_blocks``. Points stay on disk unless ``in_memory``.

    Attributes:
        survey: The scene's summary.
        voxels: Its number of occupied voxels.
        spacing: Its point spacing.
    """

    def __init__(self, name: str, folder: Path, in_memory: bool) -> None:
        self.name = name
        self.survey = read_survey(folder)
        with NPY_LOCK, np.load(folder / BLOCKS_FILE) as index:
            self._dtype = index["layout"].dtype
            self._starts = np.cumsum([0, *index["points"]])
            self._low, self._high = index["low"], index["high"]
            self._voxels, self._label_counts = index["voxels"], index["label_counts"]
            self.spacing = float(index["spacing"])
        self.voxels = int(self._voxels.sum())
        self._path = folder / POINTS_FILE
        self._records = np.fromfile(self._path, self._dtype) if in_memory else None

    def random_point(self, rng: np.random.Generator, classes: Sequence[int] = ()) -> np.ndarray:
        """Returns the xyz of a random point: of a random one of ``classes`` if the scene has any of them."""
        present = [label for label in classes if self.survey.label_counts[label]]
        label = rng.choice(present) if present else None
        weights = self._voxels if label is None else self._label_counts[:, label]
        records = self._read(np.array([rng.choice(len(weights), p=weights / weights.sum())]))
        if label is not None:
            records = records[records["labels"] == label]
        return records["xyz"][rng.integers(len(records))].copy()

    def radius_holding(self, centre: np.ndarray, voxels: float) -> float:
        """Estimates the horizontal distance from ``centre`` within which this many voxels lie. It may be inf."""
        if voxels >= self.voxels:
            return np.inf
        # Spread each block's voxels evenly between its nearest and its farthest corner, and bisect.
        near = self._distances(centre)
        far = np.hypot(*np.maximum(centre[:2] - self._low, self._high - centre[:2]).T)
        order = np.argsort(far)
        inner, outer = 0.0, float(far[order[np.searchsorted(np.cumsum(self._voxels[order]), voxels)]])
        counts, near, far = self._voxels[near <= outer], near[near <= outer], far[near <= outer]
        for _ in range(10):
            middle = (inner + outer) / 2
            covered = (middle - near).clip(min=0) / np.maximum(np.maximum(far, middle) - near, np.finfo(float).tiny)
            inner, outer = (inner, middle) if counts @ covered >= voxels else (middle, outer)
        return outer

    def around(self, centre: np.ndarray, radius: float, outer_radius: float = 0.0) -> Points:
        """Returns the points within a horizontal ``radius`` of ``centre``, and some up to ``outer_radius``."""
        outer_radius = max(radius, outer_radius)
        records = self._read(np.flatnonzero(self._distances(centre) <= outer_radius))
        if radius < np.inf:
            squared = (records["xyz"][:, 0] - centre[0]) ** 2 + (records["xyz"][:, 1] - centre[1]) ** 2
            kept = squared <= radius**2
            kept[::_OUTER_STRIDE] = squared[::_OUTER_STRIDE] <= outer_radius**2
            records = records.take(np.flatnonzero(kept))
        return from_records(records)

    def _distances(self, centre: np.ndarray) -> np.ndarray:
        return np.hypot(*np.maximum(self._low - centre[:2], centre[:2] - self._high).clip(min=0).T)

    def _read(self, blocks: np.ndarray) -> np.ndarray:
        runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1)
        spans = [self._starts[[run[0], run[-1] + 1]] * self._dtype.itemsize for run in runs]
        if self._records is not None:
            stored = self._records.view(np.uint8)
            return np.concatenate([stored[start:end] for start, end in spans]).view(self._dtype)
        sizes = [end - start for start, end in spans]
        data = np.empty(sum(sizes), np.uint8)
        try:
            # Plain reads rather than a memory map, whose pages would pile up in every loader worker.
            with self._path.open("rb") as stream:
                for (start, _), piece in zip(spans, np.split(data, np.cumsum(sizes)[:-1]), strict=True):
                    stream.seek(start)
                    if stream.readinto(piece.data) != len(piece):
                        raise EOFError
        except (FileNotFoundError, EOFError) as error:
            raise InputError(
                f"The prepared copy of scene {self.name} has gone from {self._path.parent}: the cache was cleared, or "
                "the scene changed and was prepared anew. Start or resume the run again."
            ) from error
        return data.view(self._dtype)
