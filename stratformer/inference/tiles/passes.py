"""Prepares the network's input: from a block to its tiles, and from passes over tiles to a batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stratformer.checkpoint.settings import Tiling
from stratformer.data.points import Points
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.samples import Sample
from stratformer.inference.tiles.protocols import Protocol, View
from stratformer.inference.tiles.tiling import Box, Tile, plan_tiles, voxel_centres

_SCENE_MINIMUM = np.zeros(3)  # A block's coordinates start there.


@dataclass(frozen=True)
class Pass:
    """One look at a tile. With `turn` = k, each voxel shows its k-th point, and only that point gets the vote."""

    tile: Tile
    view: View
    turn: int | None = None

    @property
    def is_first(self) -> bool:
        return self.view == View() and not self.turn


@dataclass(frozen=True)
class PassInput:
    """A pass's sample, and the way back from its voxels to the block's points.

    Attributes:
        points: int64 [n], the tile's points within the block, ascending.
        voxels: int64 [n], each point's row in the sample.
        weights, owned: [n], as in `Tile`.
        voters: selects those of the n points that get this pass's votes.
    """

    sample: Sample
    points: np.ndarray
    voxels: np.ndarray
    weights: np.ndarray
    owned: np.ndarray
    voters: np.ndarray | slice
    is_first: bool


class Block:
    """A block's points with all their features, and its tiles.

    Attributes:
        rows: int64 [n], each point's row in the scene, or -1 if it is borrowed.
    """

    def __init__(self, points: Points, box: Box, preprocessing: Preprocessing, tiling: Tiling) -> None:
        assert points.rows is not None
        self.rows = points.rows
        self._preprocessing = preprocessing
        self._points = preprocessing.add_heights(points, _SCENE_MINIMUM)
        shown, voxel_of_point = preprocessing.sample_voxels(points, _SCENE_MINIMUM)
        self.tiles = list(plan_tiles(voxel_centres(points.xyz[shown], preprocessing.voxel_size), box, tiling))
        self._by_voxel = np.argsort(voxel_of_point, kind="stable")
        self._counts = np.bincount(voxel_of_point)
        self._starts = np.cumsum(self._counts) - self._counts

    def passes(self, protocol: Protocol) -> Iterator[Pass]:
        for tile in self.tiles:
            for view in protocol.views:
                if not protocol.every_point:
                    yield Pass(tile, view)
                    continue
                _, voxels = self._preprocessing.sample_voxels(*self._seen_from(view, self._members(tile)[0]))
                yield from (Pass(tile, view, turn) for turn in range(np.bincount(voxels).max()))

    def prepare(self, look: Pass) -> PassInput:
        members, places = self._members(look.tile)
        points, anchor = self._seen_from(look.view, members)
        shown, voxels = self._preprocessing.sample_voxels(points, anchor, look.turn or 0)
        sample = self._preprocessing.to_sample(points.take(shown))
        voters = slice(None) if look.turn is None else shown
        weights, owned = look.tile.weights[places], look.tile.owned[places]
        return PassInput(sample, members, voxels, weights, owned, voters, look.is_first)

    def _members(self, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
        """The tile's points, ascending, and the place of each one's voxel in the tile."""
        counts = self._counts[tile.voxels]
        places = np.repeat(np.arange(len(counts)), counts)
        skipped = self._starts[tile.voxels] - (np.cumsum(counts) - counts)
        members = self._by_voxel[np.arange(len(places)) + skipped[places]]
        order = np.argsort(members)
        return members[order], places[order]

    def _seen_from(self, view: View, members: np.ndarray) -> tuple[Points, np.ndarray]:
        """The points turned as the view says, and the anchor of its voxel grid."""
        points = self._points.take(members)
        if view.quarter_turns:
            points = replace(points, xyz=points.xyz @ view.rotation.T)
        return points, _SCENE_MINIMUM - view.grid_shift * self._preprocessing.voxel_size


def batched(passes: Iterator[Pass], max_points: int) -> Iterator[Sequence[Pass]]:
    """Consecutive passes with at most `max_points` voxels together, or one alone."""
    batch: list[Pass] = []
    size = 0
    for look in passes:
        if batch and size + len(look.tile.voxels) > max_points:
            yield batch
            batch, size = [], 0
        batch.append(look)
        size += len(look.tile.voxels)
    if batch:
        yield batch
