"""Blends what the tiles of one scene say into one label, score and instance per row."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from stratformer.inference.instances.extraction import SceneInstances
from stratformer.inference.instances.merging import InstanceMerger, MergedInstances
from stratformer.inference.tiles.blocks import SpooledScene
from stratformer.inference.tiles.passes import Block
from stratformer.inference.tiles.spool import ROWS_PER_PAGE, Spool


@dataclass(frozen=True)
class Segmentation:
    """The result for the rows of a scene. What concerns instances and masks is None for a semantic model.

    Attributes:
        labels: int64 [N] class indices; -1 for a row that the model did not see.
        scores: float32 [N], the probability of that class; 0 for such a row.
        instances: int64 [N], disjoint and numbered by falling score; -1 for none.
        masks: bool CSR [P, N], the candidates that AP ranks. They may overlap.
        mask_classes, mask_scores: int64 and float32 [P].
        object_scores: float32, one for each instance of the whole scene.
        probabilities, features: float32 [N, classes] and [N, C] if they were asked for; 0 in an unseen row.
    """

    labels: np.ndarray
    scores: np.ndarray
    instances: np.ndarray | None = None
    masks: sparse.csr_array | None = None
    mask_classes: np.ndarray | None = None
    mask_scores: np.ndarray | None = None
    object_scores: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    features: np.ndarray | None = None


class SceneVotes:
    """Sums votes in memory for the current block, and spools the sums of finished blocks by row.

    A vote holds the class probabilities and, after them, any features, all times a weight.
    """

    def __init__(self, scene: SpooledScene, num_classes: int, panoptic: bool) -> None:
        self.scene = scene
        self._num_classes = num_classes
        self._spool = Spool(scene.scratch)
        self._block: Block | None = None
        self._block_votes = np.zeros((0, num_classes), np.float32)
        self._voted = np.zeros(0, bool)
        self._last_page: tuple[int, dict[str, np.ndarray]] | None = None
        self._merger = InstanceMerger(scene.scratch) if panoptic else None
        self._corrections = Spool(scene.scratch)
        self._num_tiles = 0
        self._first_tile: tuple[np.ndarray, np.ndarray, SceneInstances] | None = None

    def add_votes(self, block: Block, voters: np.ndarray, votes: np.ndarray) -> None:
        """Add `votes` [n, width] for the distinct `voters` [n] of a block."""
        if block is not self._block:
            self._finish_block()
            self._block = block
            self._block_votes = np.zeros((block.voter_of_point.max() + 1, votes.shape[1]), np.float32)
            self._voted = np.zeros(len(self._block_votes), bool)
        _add_rows(self._block_votes, voters, votes)
        self._voted[voters] = True

    def add_instances(
        self, rows: np.ndarray, owned: np.ndarray, voxels: np.ndarray, found: SceneInstances, likeliest: np.ndarray
    ) -> None:
        """Add a tile's panoptic labelling.

        Args:
            rows, owned, voxels: per point, its row (-1 if borrowed), whether the tile owns it, and its voxel.
            likeliest: per voxel, the semantic head's class. Where the labelling removed a speck, votes are overruled.
        """
        assert self._merger is not None
        rows, owned, voxels = (column[rows >= 0] for column in (rows, owned, voxels))
        scores = np.column_stack([found.instance_scores, found.object_scores])
        self._merger.add_tile(rows, owned, found.instance[voxels], found.instance_classes, scores)
        corrected = owned & ((found.semantic != likeliest) & (found.instance < 0))[voxels]
        self._corrections.append_by_page(row=rows[corrected], label=found.semantic[voxels[corrected]])
        self._num_tiles += 1
        self._first_tile = (rows, voxels, found) if self._num_tiles == 1 else None

    def rows(self, start: int, stop: int, probabilities: bool = False) -> Segmentation:
        """The result for some rows, without masks. Memory follows their number."""
        self._finish_block()
        first, last = start // ROWS_PER_PAGE, max(start, stop - 1) // ROWS_PER_PAGE
        pages = [self._page(page) for page in range(first, last + 1)]
        wanted = slice(start - first * ROWS_PER_PAGE, stop - first * ROWS_PER_PAGE)
        names = [name for name in pages[0] if probabilities or name != "probabilities"]
        columns = {name: np.concatenate([page[name] for page in pages])[wanted] for name in names}
        return Segmentation(**columns, object_scores=None if self._merger is None else self._merged.object_scores)

    def whole(self) -> Segmentation:
        """The result for all rows. An uncut scene keeps the decoder's own masks; otherwise they are the instances."""
        result = self.rows(0, self.scene.num_rows)
        if result.instances is None:
            return result
        if self._first_tile is None:
            masks = instance_masks(result.instances, len(self._merged.classes))
            return replace(result, masks=masks, mask_classes=self._merged.classes, mask_scores=self._merged.scores)
        rows, voxels, found = self._first_tile
        shape = (found.masks.shape[1], self.scene.num_rows)
        masks = sparse.csr_array(found.masks) @ sparse.csr_array((np.ones(len(rows), bool), (voxels, rows)), shape)
        return replace(result, masks=masks, mask_classes=found.classes, mask_scores=found.scores)

    def _finish_block(self) -> None:
        if (block := self._block) is None:
            return
        points = np.flatnonzero((block.rows >= 0) & self._voted[block.voter_of_point])
        votes = self._block_votes.take(block.voter_of_point[points], axis=0)
        self._spool.append_by_page(row=block.rows[points], votes=votes)
        self._block, self._block_votes = None, self._block_votes[:0].copy()

    @cached_property
    def _merged(self) -> MergedInstances:
        assert self._merger is not None
        return self._merger.merge()

    def _page(self, page: int) -> dict[str, np.ndarray]:
        if self._last_page is None or self._last_page[0] != page:  # A reader's chunks may be far smaller than a page.
            self._last_page = page, self._decide(page)
        return self._last_page[1]

    def _decide(self, page: int) -> dict[str, np.ndarray]:
        """The per-row entries of a page's `Segmentation`."""
        first_row = page * ROWS_PER_PAGE
        num_rows = min(ROWS_PER_PAGE, self.scene.num_rows - first_row)
        votes = np.zeros((num_rows, self._block_votes.shape[1]), np.float32)
        for piece in self._spool.pieces(page):
            _add_rows(votes, piece["row"] - first_row, piece["votes"])
        totals = sum(votes.T[: self._num_classes], np.zeros(num_rows, np.float32))
        votes /= np.where(totals > 0, totals, 1)[:, None]
        probabilities, features = np.split(votes, [self._num_classes], axis=1)
        labels = np.where(totals > 0, probabilities.argmax(axis=1), -1)
        columns = {"labels": labels, "probabilities": probabilities}
        for piece in self._corrections.pieces(page):
            labels[piece["row"] - first_row] = piece["label"]
        if self._merger is not None:
            instances = np.append(self._merged.of_claim, -1)[self._merger.owners_claims(page, num_rows)]
            labels[instances >= 0] = self._merged.classes[instances[instances >= 0]]
            columns["instances"] = instances
        if features.shape[1]:
            columns["features"] = features
        return {**columns, "scores": probabilities[np.arange(num_rows), labels]}


def _add_rows(sums: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """`sums[rows] += values`. NumPy stores short rows several times faster as single items."""
    item = f"V{sums.itemsize * sums.shape[1]}"
    sums.view(item).put(rows, np.add(sums.take(rows, axis=0), values, order="C", dtype=sums.dtype).view(item))


def instance_masks(instances: np.ndarray, num_instances: int) -> sparse.csr_array:
    """Bool CSR [num_instances, N] from each row's instance, or -1."""
    rows = np.flatnonzero(instances >= 0)
    return sparse.csr_array((np.ones(len(rows), bool), (instances[rows], rows)), (num_instances, len(instances)))
