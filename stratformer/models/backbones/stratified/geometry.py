"""Everything about a batch that depends on its coordinates alone."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from stratformer.errors import InputError
from stratformer.geometry.windows import LevelPoints, PatternBuilder, grid_cells, rows_by_cell, sample_counts
from stratformer.ops.spatial.coordinates import host_offsets, host_points, offsets_of
from stratformer.ops.spatial.point_tree import PointTree
from stratformer.ops.spatial.sampling import checked_counts
from stratformer.structures.hierarchy import Level, Windows
from stratformer.structures.transfer import Geometry

DOWN_RATIO = 4
DOWN_NEIGHBOURS = 16
UP_NEIGHBOURS = 3
STEM_NEIGHBOURS = 34
STEM_RADIUS_VOXELS = 2.5


@dataclass
class Hierarchy(Geometry):
    """The levels of a batch of N points, finest first.

    Attributes:
        levels: level 0 holds all N points.
        order: int64 [N], the input row of each row of level 0.
        inverse: int64 [N], the row of level 0 of each input row.
        stem_neighbours: int32 [N, 34], rows of level 0 within the stem's radius, nearest first, then -1.
    """

    levels: tuple[Level, ...]
    order: Tensor
    inverse: Tensor
    stem_neighbours: Tensor


@dataclass(frozen=True)
class GeometryBuilder:
    """Maps (xyz, offsets) to their `Hierarchy`. It is small and picklable, for data-loader workers.

    Attributes:
        blocks: the number of attention blocks of each level.
    """

    voxel_size: float
    window_voxels: float
    blocks: tuple[int, ...]
    pattern: PatternBuilder

    def __call__(self, xyz: Tensor, offsets: Tensor) -> Hierarchy:
        """The work is done on the CPU; the result is on the device of `xyz`."""
        xyz = torch.as_tensor(xyz)
        points = host_points(xyz.float())
        window = self.voxel_size * self.window_voxels
        clouds = [_SortedCloud(points, host_offsets(offsets, len(points)), window)]
        for index in range(1, len(self.blocks)):
            clouds.append(clouds[-1].coarser(window * 2**index))
        levels = [self._level(cloud, index) for index, cloud in enumerate(clouds)]
        for (fine, coarse), (fine_level, coarse_level) in zip(pairwise(clouds), pairwise(levels), strict=True):
            coarse_level.down = fine.nearest_to(coarse, DOWN_NEIGHBOURS)
            fine_level.up, fine_level.up_weights = coarse.interpolation_to(fine)
        finest = clouds[0]
        stem = finest.nearest_to(finest, STEM_NEIGHBOURS, radius=STEM_RADIUS_VOXELS * self.voxel_size)
        hierarchy = Hierarchy(tuple(levels), torch.from_numpy(finest.order), torch.from_numpy(finest.inverse), stem)
        return hierarchy if xyz.device.type == "cpu" else hierarchy.to(xyz.device)

    def _level(self, cloud: _SortedCloud, index: int) -> Level:
        level = Level(torch.from_numpy(cloud.xyz).float(), torch.from_numpy(cloud.offsets))
        if blocks := self.blocks[index]:
            points = LevelPoints(level.xyz, level.offsets, index, self.voxel_size * 2**index, blocks, cloud.farthest)
            level.windows = self._checked(self.pattern(points), len(level.xyz))
        return level

    def _checked(self, windows: object, rows: int) -> tuple[Windows, ...]:
        if isinstance(windows, list | tuple) and windows and all(_covers(entry, rows) for entry in windows):
            return tuple(windows)
        raise InputError(
            f"{type(self.pattern).__name__} must return a list of one or more Windows, each with a pattern of {rows} "
            f"queries and {rows} keys and with positions of shape [{rows}, 3]"
        )


def _covers(windows: object, rows: int) -> bool:
    if not isinstance(windows, Windows):
        return False
    return windows.pattern.num_queries == windows.pattern.num_keys == rows and windows.positions.shape == (rows, 3)


class _SortedCloud:
    """The points of one level. Searches see them in the given order, which decides ties; results use sorted rows."""

    def __init__(self, points: np.ndarray, offsets: np.ndarray, window: float) -> None:
        self.tree, self.offsets = PointTree(points, offsets), offsets
        # Windows appear in the order of the tree's leaves, so windows that touch tend to be close in memory too.
        cells = grid_cells(points.take(self.tree.order, axis=0), offsets, window, step=window)
        self.order = self.tree.order[rows_by_cell(cells, offsets)[1]]
        self.inverse = np.empty_like(self.order)
        self.inverse[self.order] = np.arange(len(points))
        self.xyz = points.take(self.order, axis=0)
        self._counts = sample_counts(offsets, DOWN_RATIO)
        self._picks = self.tree.farthest(self._counts)

    def coarser(self, window: float) -> _SortedCloud:
        return _SortedCloud(self.tree.points.take(self._picks, axis=0), offsets_of(self._counts), window)

    def farthest(self, counts: Tensor) -> Tensor:
        """Sampling is incremental, so the picks for the next level usually contain the answer."""
        wanted = checked_counts(counts, self.offsets)
        if (wanted > self._counts).any():
            return torch.from_numpy(self.inverse[self.tree.farthest(wanted)])
        skipped = offsets_of(self._counts - wanted)[:-1]
        return torch.from_numpy(self.inverse[self._picks[np.arange(wanted.sum()) + np.repeat(skipped, wanted)]])

    def nearest_to(
        self, queries: _SortedCloud, k: int, radius: float = np.inf, distances: np.ndarray | None = None
    ) -> Tensor:
        rows = self.tree.nearest(
            queries.xyz, queries.offsets, k, radius=radius, labels=self.inverse, distances=distances
        )
        return torch.from_numpy(rows)

    def interpolation_to(self, finer: _SortedCloud) -> tuple[Tensor, Tensor]:
        distances = np.empty((len(finer.xyz), UP_NEIGHBOURS))
        rows = self.nearest_to(finer, UP_NEIGHBOURS, distances=distances)
        weights = 1 / (distances + 1e-8)
        weights /= weights.sum(axis=1, keepdims=True)
        return rows, torch.from_numpy(weights).float()
