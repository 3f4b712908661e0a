"""Prepares the network's input: from a block to its tiles, and from passes over tiles to a batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stratformer.checkpoint.settings import Tiling
from stratformer.data.points import Points
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.samples import Sample
from stratformer.inference.tiles.protocols import Protocol, View
from stratformer.inference.tiles.tiling import Box, Tile, halve_tile, plan_tiles, voxel_centres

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
    """A pass's sample, and the way from its rows to the block's voters.

    Attributes:
        voters: int64 [n], distinct.
        sources: selects each of these voters' row in the sample.
        weights: float32 [n], as in `Tile`.
    """

    look: Pass
    sample: Sample
    voters: np.ndarray
    sources: np.ndarray | slice
    weights: np.ndarray


class Block:
    """A block's points with all their features, and its tiles.

    Votes are summed per *voter*. That is a voxel if all passes share one grid, which is cheaper, and otherwise a point.

    Attributes:
        rows: int64 [n], each point's row in the scene, or -1 if it is borrowed.
        voter_of_point: int64 [n].
    """

    def __init__(
        self, points: Points, box: Box, preprocessing: Preprocessing, tiling: Tiling, protocol: Protocol
    ) -> None:
        assert points.rows is not None
        self.rows = points.rows
        self._preprocessing, self._tiling, self._protocol = preprocessing, tiling, protocol
        self._points = preprocessing.add_heights(points, _SCENE_MINIMUM)
        self._shown, self._voxel_of_point = preprocessing.sample_voxels(self._points, _SCENE_MINIMUM)
        if preprocessing.voxel_point == "central":  # The network's sampling starts from the first voxel.
            order = np.lexsort(points.xyz[self._shown].T)
            self._shown, self._voxel_of_point = self._shown[order], np.argsort(order)[self._voxel_of_point]
        self._centres = voxel_centres(points.xyz[self._shown], preprocessing.voxel_size)
        self._own_points = np.bincount(self._voxel_of_point[self.rows >= 0], minlength=len(self._shown))
        self._voxels_vote = protocol == Protocol((View(),))
        self.voter_of_point = self._voxel_of_point if self._voxels_vote else np.arange(len(points))
        # A tile that sees none of the scene's own points lies wholly in a borrowed margin.
        self.tiles = [tile for tile in plan_tiles(self._centres, box, tiling) if self._own_points[tile.voxels].any()]

    def passes(self) -> Iterator[Pass]:
        for tile in self.tiles:
            for view in self._protocol.views:
                if not self._protocol.every_point:
                    yield Pass(tile, view)
                    continue
                _, voxels = self._preprocessing.sample_voxels(*self._seen_from(view, self.members(tile)[0]))
                yield from (Pass(tile, view, turn) for turn in range(np.bincount(voxels).max()))

    def halve(self, tile: Tile) -> list[Pass]:
        """A first pass over each of the smaller tiles that can take the place of `tile`."""
        return [Pass(part, View()) for part in halve_tile(tile, self._centres[tile.voxels], self._tiling)]

    def prepare(self, look: Pass) -> PassInput:
        """In a first pass, the sample's rows are the tile's voxels, in their order."""
        tile = look.tile
        if self._voxels_vote:
            sample = self._preprocessing.to_sample(self._points.take(self._shown[tile.voxels]), anchor=_SCENE_MINIMUM)
            return PassInput(look, sample, tile.voxels, slice(None), tile.weights)
        members, places = self.members(tile)
        points, anchor = self._seen_from(look.view, members)
        shown, voxels = self._preprocessing.sample_voxels(points, anchor, look.turn or 0)
        voting = slice(None) if look.turn is None else shown
        sample = self._preprocessing.to_sample(points.take(shown), anchor=anchor)
        return PassInput(look, sample, members[voting], voxels[voting], tile.weights[places[voting]])

    def count_owned(self, tile: Tile) -> int:
        """The number of the scene's own points that the tile owns."""
        return int(self._own_points[tile.voxels[tile.owned]].sum())

    def members(self, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
        """The tile's points, ascending, and the place of each one's voxel in the tile."""
        place_of_voxel = np.full(len(self._shown), -1)
        place_of_voxel[tile.voxels] = np.arange(len(tile.voxels))
        places = place_of_voxel.take(self._voxel_of_point)
        return np.flatnonzero(places >= 0), places[places >= 0]

    def _seen_from(self, view: View, members: np.ndarray) -> tuple[Points, np.ndarray]:
        """The points turned as the view says, and the anchor of its voxel grid."""
        points = self._points.take(members)
        if view.quarter_turns:
            points = points.mapped(view.rotation)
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
