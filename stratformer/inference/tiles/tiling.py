"""Cuts a scene into overlapping tiles that fit a point budget.

Everything here is measured in voxels from the scene's minimum, so tiles do not depend on where the scene lies.
The scene's box is halved until each part fits. That gives a regular grid where density is even, and a cost that
follows the number of points, not the extent, where it is not.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from stratformer.checkpoint.settings import Tiling

# A tile is cut across z only when it is this many times taller than wide: crowns need their ground.
_TALLEST_ASPECT = 3.0
# In a wider tile, as one stray point makes it, float32 coordinates would be too coarse.
_WIDEST_TILE = 16_384


@dataclass(frozen=True)
class Box:
    """The half-open box low <= x < high; both are float64 [3]."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of_scene(cls, first: np.ndarray, last: np.ndarray, shift: float) -> Box:
        """The box to halve for a scene whose voxel centres run from `first` to `last`."""
        size = last - first + 1
        low = first - 0.5 - shift % size
        return cls(low, low + (2 if shift else 1) * size)  # Twice the size keeps the tiles' widths and moves the cuts.

    @property
    def size(self) -> np.ndarray:
        return self.high - self.low

    def halves(self, axis: int) -> tuple[Box, Box]:
        middle = np.where(np.arange(3) == axis, (self.low + self.high) / 2, np.nan)
        return Box(self.low, np.fmin(self.high, middle)), Box(np.fmax(self.low, middle), self.high)

    def contains(self, centres: np.ndarray, margin: float = 0.0) -> np.ndarray:
        """Which of the voxel centres [3, n] lie in the box, once it is grown by `margin`."""
        return ((centres >= self.low[:, None] - margin) & (centres < self.high[:, None] + margin)).all(axis=0)

    def shrunk_to(self, first: np.ndarray, last: np.ndarray) -> Box:
        """The smallest box reached by halving that still holds the centres from `first` to `last`."""
        box = self
        for axis in range(3):
            while box.size[axis] > 1:
                lower, upper = box.halves(axis)
                if first[axis] < upper.low[axis] <= last[axis]:
                    break
                box = lower if last[axis] < upper.low[axis] else upper
        return box


@dataclass(frozen=True)
class Tile:
    """The voxels that the network sees at once.

    Attributes:
        voxels: int64 [n], ascending.
        weights: float32 [n], above 0. They fall linearly across the margin, so neighbours blend without a seam.
        owned: bool [n], true outside the margin. Exactly one tile owns each voxel.
        box: holds the owned voxels.
    """

    voxels: np.ndarray
    weights: np.ndarray
    owned: np.ndarray
    box: Box


def voxel_centres(coordinates: np.ndarray, voxel_size: float) -> np.ndarray:
    """The centre of each coordinate's voxel, in voxels."""
    return np.floor(coordinates / voxel_size) + 0.5


def plan_tiles(centres: np.ndarray, box: Box, tiling: Tiling) -> Iterator[Tile]:
    """Tiles that own those of the voxel centres [n, 3] that lie in `box`; the others serve as margin."""
    # Coordinates are [3, n] from here on, because NumPy is several times faster along the long axis.
    pending = [(box, np.arange(len(centres)), np.ascontiguousarray(centres.T))]
    while pending:
        box, voxels, near = pending.pop()
        within_reach = box.contains(near, tiling.margin())
        voxels, near = voxels[within_reach], near.compress(within_reach, axis=1)
        owned = box.contains(near)
        if not owned.any():
            continue
        core = near.compress(owned, axis=1)
        box = box.shrunk_to(core.min(axis=1), core.max(axis=1))
        margin = tiling.margin(np.sort(box.size)[1:].mean())
        seen = box.contains(near, margin)
        fits = np.count_nonzero(seen) <= tiling.max_points and box.size.max() <= _WIDEST_TILE
        if fits or box.size.max() <= 1:
            yield Tile(voxels[seen], _blending_weights(near.compress(seen, axis=1), box, margin), owned[seen], box)
        else:
            pending.extend((half, voxels, near) for half in reversed(box.halves(_axis_to_cut(core, box))))


def halve_tile(tile: Tile, centres: np.ndarray, tiling: Tiling) -> Iterator[Tile]:
    """Smaller tiles that together own what `tile` owns. `centres` [n, 3] are those of its voxels."""
    for half in tile.box.halves(_axis_to_cut(centres[tile.owned].T, tile.box)):
        for part in plan_tiles(centres, half, tiling):
            yield replace(part, voxels=tile.voxels[part.voxels])


def _axis_to_cut(core: np.ndarray, box: Box) -> int:
    """The axis along which the voxels spread most. Unlike the box's sides, their spread resists stray points."""
    spread = core.std(axis=1) if box.size.max() <= _WIDEST_TILE else box.size
    return int(np.argmax(spread / (1, 1, _TALLEST_ASPECT)))


def _blending_weights(centres: np.ndarray, box: Box, margin: float) -> np.ndarray:
    depth = np.minimum(centres - box.low[:, None], box.high[:, None] - centres) + margin
    # Fading only in the margin averages neighbours more evenly than one ramp across the overlap: steadier labels.
    return np.minimum((depth + 0.5) / (margin + 1), 1).prod(axis=0).astype(np.float32)
