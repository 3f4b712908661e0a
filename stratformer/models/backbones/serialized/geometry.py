"""The levels of a batch's voxel grid, with their neighbours and their patches along four curves."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from stratformer.ops.spatial.coordinates import host_offsets, host_points
from stratformer.ops.spatial.curves import CURVES, MAX_DEPTH, curve_order, patch_pattern
from stratformer.ops.spatial.grids import GridPooling, grid_pool, voxel_neighbours
from stratformer.settings import require
from stratformer.structures.pattern import AttentionPattern
from stratformer.structures.transfer import Geometry, Transferable

STEM_SIZE = 5


@dataclass
class GridLevel(Transferable):
    """The n occupied voxels of one level, in Z order within each scene.

    Attributes:
        xyz: float32 [n, 3], the mean of each voxel's children.
        cells: float32 [n, 3], whole numbers from 0 in each scene.
        offsets: int64 [scenes + 1].
        parents: int64 [finer rows], the row here of each row of the finer level; at level 0, of each of the batch's.
        children: int32 [n, 8], the finer rows, then -1. None at level 0.
        neighbours: int32 [n, 27]. None where nothing is convolved.
        patches: one pattern per curve. Empty where nothing attends.
    """

    xyz: Tensor
    cells: Tensor
    offsets: Tensor
    parents: Tensor
    children: Tensor | None
    neighbours: Tensor | None
    patches: tuple[AttentionPattern, ...]


@dataclass
class Grid(Geometry):
    """The levels, finest first, the batch's own int64 `offsets`, and the stem's table, int32 [n, 125]."""

    levels: tuple[GridLevel, ...]
    offsets: Tensor
    stem_neighbours: Tensor | None


@dataclass(frozen=True)
class GridBuilder:
    """Maps (xyz, offsets) to their `Grid`, on the CPU. Points that share a voxel share its row.

    Attributes:
        convolves, attends: what the blocks of each level do.
        curve_margin: as in `Variant`.
    """

    voxel_size: float
    patch_size: int
    convolves: tuple[bool, ...]
    attends: tuple[bool, ...]
    stem_convolves: bool
    curve_margin: int

    on_voxel_grid: ClassVar[bool] = True  # The loader then gives coordinates from a corner of its own voxel grid.

    def __call__(self, xyz: Tensor, offsets: Tensor) -> Grid:
        xyz = torch.as_tensor(xyz)
        points = host_points(xyz.float())
        bounds = host_offsets(offsets, len(points))
        cells = self._cells(points, bounds)
        order = curve_order(cells, bounds, "z", self._depths(cells, bounds))
        pooling, points = grid_pool(cells.take(order, axis=0), bounds, stride=1), points.take(order, axis=0)
        stem = voxel_neighbours(pooling.cells, pooling.offsets, STEM_SIZE) if self.stem_convolves else None
        levels: list[GridLevel] = []
        for index in range(len(self.attends)):
            if index:
                pooling = grid_pool(pooling.cells, pooling.offsets)
            points = pooling.mean(points)
            levels.append(self._level(index, pooling, points))
        levels[0].parents = torch.empty_like(levels[0].parents).index_copy(
            0, torch.from_numpy(order), levels[0].parents
        )
        grid = Grid(tuple(levels), torch.tensor(bounds), None if stem is None else torch.from_numpy(stem))
        return grid if xyz.device.type == "cpu" else grid.to(xyz.device)

    def _cells(self, points: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        cells = np.floor(points.astype(np.float64) / self.voxel_size)
        for begin, end in pairwise(offsets):
            if begin < end:
                cells[begin:end] -= [column.min() for column in cells[begin:end].T]
        require(
            cells.max(initial=0) < 2**MAX_DEPTH - STEM_SIZE,
            f"A scene spans {cells.max(initial=0):.3g} voxels of {self.voxel_size:g}, and this backbone takes "
            f"{2**MAX_DEPTH - STEM_SIZE:,}. Remove far outliers, or use larger voxels.",
        )
        return cells.astype(np.int64)

    def _depths(self, cells: np.ndarray, offsets: np.ndarray) -> list[int]:
        """Of each scene's own extent, since a Hilbert curve's course depends on it."""
        extents = (int(cells[begin:end].max(initial=0)) for begin, end in pairwise(offsets))
        return [(extent + self.curve_margin).bit_length() for extent in extents]

    def _level(self, index: int, pooling: GridPooling, points: np.ndarray) -> GridLevel:
        cells, offsets = pooling.cells, pooling.offsets
        depths = self._depths(cells, offsets)
        orders = (curve_order(cells, offsets, curve, depths) for curve in CURVES if self.attends[index])
        return GridLevel(
            torch.from_numpy(points).float(),
            torch.from_numpy(cells).float(),
            torch.from_numpy(offsets),
            torch.from_numpy(pooling.parents),
            torch.from_numpy(pooling.children) if index else None,
            torch.from_numpy(voxel_neighbours(cells, offsets)) if self.convolves[index] else None,
            tuple(patch_pattern(order, offsets, self.patch_size) for order in orders),
        )
