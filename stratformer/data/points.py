"""The usable points of a scene, with only the attributes and labels that a model needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

ANNOTATIONS = ("labels", "instances", "superpoints")
NORMALS, POSITION = "normals", "position"  # attributes that turn with the points


@dataclass
class Points:
    """Points between reading and voxelisation. Operations return new objects and never write into the arrays.

    Attributes:
        xyz: float64 [n, 3], finite, with z up.
        attributes: float32 [n, channels] by name, such as "colour" (0..1) or "height:5.0".
        rows: int64 [n], each point's row in its file. None for training data.
        labels: int64 [n] class indices, -1 if ignored; lower if partial.
        instances: int64 [n] ids, not necessarily consecutive; -1 outside thing classes.
        superpoints: int64 [n] ids, not necessarily consecutive.
    """

    xyz: np.ndarray
    attributes: dict[str, np.ndarray] = field(default_factory=dict)
    rows: np.ndarray | None = None
    labels: np.ndarray | None = None
    instances: np.ndarray | None = None
    superpoints: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.xyz)

    def take(self, index: np.ndarray | slice) -> Points:
        """Returns the points chosen by row numbers, a boolean mask or a slice."""
        if isinstance(index, slice):
            return _combine([self], lambda arrays: arrays[0][index])
        chosen = np.flatnonzero(index) if index.dtype == bool else index
        return _combine([self], lambda arrays: arrays[0].take(chosen, axis=0))

    @staticmethod
    def concatenate(parts: Sequence[Points]) -> Points:
        """Joins parts end to end, leaving ids as they are. An array that one part lacks is left out."""
        return _combine(parts, np.concatenate)

    def mapped(self, matrix: np.ndarray) -> Points:
        """Returns the points at `xyz @ matrix.T`, with their normals turned to match."""
        turned = {
            name: (values @ (matrix.T if name == POSITION else np.linalg.inv(matrix))).astype(np.float32)
            for name, values in self.attributes.items()
            if name in (NORMALS, POSITION)
        }
        return replace(self, xyz=self.xyz @ matrix.T, attributes=self.attributes | turned)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the minimum and the maximum corner, each float64 [3]."""
        # NumPy reduces single columns several times faster than the first axis of a narrow array.
        return np.array([axis.min() for axis in self.xyz.T]), np.array([axis.max() for axis in self.xyz.T])


def _combine(parts: Sequence[Points], function: Callable[[list[np.ndarray]], np.ndarray]) -> Points:
    combined = Points(function([part.xyz for part in parts]))
    for name in parts[0].attributes:
        if all(name in part.attributes for part in parts):
            combined.attributes[name] = function([part.attributes[name] for part in parts])
    for name in ("rows", *ANNOTATIONS):
        arrays = [getattr(part, name) for part in parts]
        if all(array is not None for array in arrays):
            setattr(combined, name, function(arrays))
    return combined
