"""One scene's network input, and the joining of several into a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stratformer.structures.batch import PointBatch


@dataclass
class Sample:
    """A scene, crop or tile with one point per voxel.

    Attributes:
        xyz: float32 [n, 3] with z up, shifted so that the minimum is 0.
        features: float32 [n, channels].
        labels: int64 [n] class indices, -1 if ignored.
        instances: int64 [n], numbered from 0; -1 for none.
        superpoints: int64 [n], numbered from 0.
        name: The scene's name.
        candidates: bool [n, classes], what each point with a partial label may be. Its label is -1.
        grid_offset: float64 [3]. `floor((xyz + grid_offset) / voxel_size)` are the voxels.
    """

    xyz: np.ndarray
    features: np.ndarray
    labels: np.ndarray | None = None
    instances: np.ndarray | None = None
    superpoints: np.ndarray | None = None
    name: str = ""
    candidates: np.ndarray | None = None
    grid_offset: np.ndarray = field(default_factory=lambda: np.zeros(3))

    def __len__(self) -> int:
        return len(self.xyz)


def collate(
    samples: Sequence[Sample], geometry_builder: Callable[[torch.Tensor, torch.Tensor], Any] | None = None
) -> PointBatch:
    """Lays samples end to end and, given a model's geometry builder, adds their levels and attention patterns."""

    def joined(arrays: list[Any]) -> torch.Tensor | None:
        return None if any(array is None for array in arrays) else torch.from_numpy(np.concatenate(arrays))

    xyz = torch.from_numpy(np.concatenate([sample.xyz for sample in samples]))
    offsets = torch.from_numpy(np.cumsum([0, *map(len, samples)], dtype=np.int64))
    positions = xyz
    if getattr(geometry_builder, "on_voxel_grid", False):
        shifted = [sample.xyz + sample.grid_offset for sample in samples]
        positions = torch.from_numpy(np.concatenate(shifted, dtype=np.float32))
    return PointBatch(
        xyz,
        torch.from_numpy(np.concatenate([sample.features for sample in samples])),
        offsets,
        geometry=None if geometry_builder is None else geometry_builder(positions, offsets),
        labels=joined([sample.labels for sample in samples]),
        instances=joined([sample.instances for sample in samples]),
        superpoints=joined([sample.superpoints for sample in samples]),
        candidates=joined([sample.candidates for sample in samples]),
        names=tuple(sample.name for sample in samples),
    )
