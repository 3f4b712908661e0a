"""Pattern builders: from the points of one level to the windows of its blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from stratformer.ops.spatial.voxels import label_cells, lowest_corner
from stratformer.ops.spatial.window_groups import rows_by_label, stratified_groups
from stratformer.structures.hierarchy import Windows
from stratformer.structures.pattern import AttentionPattern

_FAR_WINDOWS = 2.0**32
_LAST_CELL = 2.0**60


@dataclass(frozen=True)
class LevelPoints:
    """What a pattern builder is given. Its tensors are on the CPU.

    Attributes:
        xyz: float32 [n, 3].
        offsets: int64 [scenes + 1]. A scene may be empty.
        level: 0 for the finest.
        voxel_size: the model's voxel size times 2 ** level.
        blocks: how many blocks the level has, at least 1.
        farthest: maps counts [scenes] to the rows of that many farthest point picks of each scene.
    """

    xyz: Tensor
    offsets: Tensor
    level: int
    voxel_size: float
    blocks: int
    farthest: Callable[[Tensor], Tensor]


PatternBuilder = Callable[[LevelPoints], Sequence[Windows]]


@dataclass(frozen=True)
class StratifiedWindows:
    """Dense keys from a point's window and sparse keys from one twice as large, shifted in every other block."""

    window_voxels: float
    sparse_key_scale: int

    def __call__(self, points: LevelPoints) -> list[Windows]:
        offsets, window = points.offsets.numpy(), points.voxel_size * self.window_voxels
        counts = sample_counts(offsets, self.sparse_key_scale)
        sparse_rows = np.sort(points.farthest(torch.from_numpy(counts)).numpy())
        # All four grids are unions of half windows, so one rounding puts a border point on the same side in each.
        halves = grid_cells(points.xyz.numpy(), offsets, window, step=window / 2)
        windows = []
        for shift in range(min(points.blocks, 2)):
            lists = stratified_groups((halves + shift) >> 1, (halves + 2 * shift) >> 2, offsets, sparse_rows)
            windows.append(Windows(_pattern(*lists), points.xyz))
        return windows


@dataclass(frozen=True)
class SwinWindows:
    """Plain windows, shifted in every other block. Positions are whole steps from the window's corner."""

    window_voxels: float
    step_voxels: float

    def __call__(self, points: LevelPoints) -> list[Windows]:
        offsets, window = points.offsets.numpy(), points.voxel_size * self.window_voxels
        windows = []
        for shift in (0, window / 2)[: points.blocks]:
            steps = grid_cells(points.xyz.numpy(), offsets, window, points.voxel_size * self.step_voxels, shift)
            cells, within = np.divmod(steps, round(self.window_voxels / self.step_voxels))
            lists = rows_by_cell(cells, offsets)
            windows.append(Windows(_pattern(*lists, *lists), torch.from_numpy(within.astype(np.float32))))
        return windows


def sample_counts(offsets: np.ndarray, ratio: int) -> np.ndarray:
    """floor(n / ratio) + 1 of each scene's n points, but never more than it has."""
    sizes = np.diff(offsets)
    return np.minimum(sizes // ratio + 1, sizes)


def grid_cells(xyz: np.ndarray, offsets: np.ndarray, window: float, step: float, shift: float = 0) -> np.ndarray:
    """int64 [n, 3]: floor((xyz - the scene's minimum + shift) / step), computed in float64."""
    scaled = xyz.astype(np.float64)
    for begin, end in pairwise(offsets):
        if begin < end:
            corner = lowest_corner(xyz[begin:end])
            # Subtracting a far outlier would round all other points into one window. This keeps the same grid.
            scaled[begin:end] -= np.where(abs(corner) > _FAR_WINDOWS * window, np.fmod(corner, 2 * window), corner)
    scaled += shift
    scaled /= step
    return np.clip(np.floor(scaled, out=scaled), -_LAST_CELL, _LAST_CELL, out=scaled).astype(np.int64)


def rows_by_cell(cells: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Offsets and rows of the occupied cells of each scene, in order of appearance."""
    labels, first_rows = label_cells(cells, offsets)
    return rows_by_label(labels, len(first_rows))


def _pattern(*lists: np.ndarray) -> AttentionPattern:
    query_offsets, query_rows, key_offsets, key_rows = map(torch.from_numpy, lists)
    size = len(query_rows)
    return AttentionPattern(query_offsets, query_rows, key_offsets, key_rows, size, size)._counted()
