"""Decides from the points which other files carry on a scene's ground, and so may lend it a margin."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

from stratformer.data.points import Points
from stratformer.ops.spatial.voxels import voxel_sample

CELL_VOXELS = 4
TOUCHING_CELLS = 2.9
_LEAST_CELL_POINTS = 4  # Fewer would leave holes in ground that is whole.
_SAME_GROUND, _SAME_GROUND_IF_BUFFERED = 0.6, 0.85  # of the smaller file's cells
_HIGHEST_STEP_CELLS = 5  # Across a seam. Height datums differ by more.
_WALL_DENSITY = 2.5


class Ground:
    """The square cells that a scan covers, each with its lowest point [n, 3] and its number of points [n]."""

    def __init__(self, cell: float) -> None:
        self.cell = cell
        self.lowest: np.ndarray = np.zeros((0, 3))
        self.counts: np.ndarray = np.zeros(0)

    def add(self, xyz: np.ndarray) -> None:
        self._group(np.concatenate([self.lowest, xyz]), np.concatenate([self.counts, np.ones(len(xyz))]))

    def coarsen(self) -> None:
        """Widen the cells until they suit the scan's density."""
        for _ in range(4):
            if np.median(self.counts) < _LEAST_CELL_POINTS:
                self.cell *= 2
                self._group(self.lowest, self.counts)

    def cells(self, xyz: np.ndarray | None = None) -> np.ndarray:
        """[n, 2], whole numbers: the cell of each point, by default of each lowest one."""
        return np.floor((self.lowest if xyz is None else xyz)[:, :2] / self.cell)

    @cached_property
    def tree(self) -> cKDTree:
        return cKDTree(self.cells(), balanced_tree=False)

    def surrounds(self, cells: np.ndarray) -> np.ndarray:
        """Which of the cells [n, 2] are covered together with all eight around them."""
        return np.asarray(self.tree.query_ball_point(cells, 1.5, return_length=True) == 9)

    def around(self, points: Points, reach: float) -> Points:
        """Those of another scan's points that are within `reach` of this ground, and not inside it."""
        rows, place = self.columns(points.xyz)
        cells = self.cells(points.xyz[rows])
        wanted = np.isfinite(self.tree.query(cells, distance_upper_bound=reach / self.cell + 1.5)[0])
        wanted[wanted] = ~self.surrounds(cells[wanted])
        return points.take(wanted[place])

    def columns(self, xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest of the points in each of their cells, and each point's place among those."""
        return voxel_sample(np.column_stack([self.cells(xyz), np.zeros(len(xyz))]), 1.0, np.zeros(3), xyz[:, 2])

    def _group(self, xyz: np.ndarray, counts: np.ndarray) -> None:
        if len(xyz):
            rows, place = self.columns(xyz)
            self.lowest, self.counts = xyz[rows], np.bincount(place, counts)


@dataclass
class Margin:
    """A neighbour's points near the scene, whether those are all, and how far its ground steps along the seam."""

    name: str
    points: Points
    is_whole: bool
    step: float


def find_margin(name: str, own: Ground, chunks: Iterable[Points], reach: float) -> Margin | None:
    """The points within `reach` of `own`, unless the file is no neighbour."""
    other, near = Ground(own.cell), []
    for points in chunks:
        other.add(points.xyz)
        near.append(own.around(points, reach))
    count = sum(map(len, near))
    step = _step_at_seam(own, other) if count else None
    return None if step is None else Margin(name, Points.concatenate(near), count == other.counts.sum(), step)


def without_rivals(own: Ground, margins: list[Margin], folder: Path) -> list[Margin]:
    """Of neighbours on the same ground, such as two epochs, only the one in the scene's `folder` or that fits best."""
    taken: set[tuple[float, ...]] = set()
    kept, folder = set(), folder.resolve()
    for margin in sorted(margins, key=lambda margin: (Path(margin.name).parent.resolve() != folder, margin.step)):
        cells = set(map(tuple, own.cells(margin.points.xyz[own.columns(margin.points.xyz)[0]]).tolist()))
        if len(cells & taken) <= _SAME_GROUND * len(cells):
            taken |= cells
            kept.add(margin.name)
    return [margin for margin in margins if margin.name in kept]  # in an order that no folder changes


def _step_at_seam(own: Ground, other: Ground) -> float | None:
    """None if the two do not continue each other."""
    distances, nearest = own.tree.query(other.cells(), distance_upper_bound=TOUCHING_CELLS)
    theirs = np.flatnonzero(np.isfinite(distances))
    ours, shared = nearest[theirs], distances[theirs] == 0
    covered = shared.sum() / min(len(own.counts), len(other.counts))
    if not len(theirs) or covered > _SAME_GROUND_IF_BUFFERED:
        return None
    cells = other.cells()[theirs]
    if (inner := own.surrounds(cells) & other.surrounds(cells)).any():
        # Tiles with a buffer share points, even if each was thinned. Another epoch does not, nor another room.
        same = (np.abs(own.lowest[ours] - other.lowest[theirs]) < own.cell / 500).all(axis=1)
        edge = ours[~own.surrounds(own.cells()[ours])]
        return 0.0 if same[inner].mean() > 0.1 and not _ends_in_a_wall(own, edge) else None
    if covered > _SAME_GROUND:
        return None
    first_row = distances[theirs] <= np.median(distances[theirs])
    if _ends_in_a_wall(own, ours) or _ends_in_a_wall(other, theirs[first_row]):
        return None
    step = abs(float(np.median(other.lowest[theirs, 2] - own.lowest[ours, 2])))
    return step if step <= _HIGHEST_STEP_CELLS * own.cell else None


def _ends_in_a_wall(ground: Ground, edge: np.ndarray) -> bool:
    """A cut through a survey is as dense as the rest of it. A room's edge is not, and has no seam to hide."""
    return len(edge) > 0 and bool(np.median(ground.counts[edge]) > _WALL_DENSITY * np.quantile(ground.counts, 0.4))
