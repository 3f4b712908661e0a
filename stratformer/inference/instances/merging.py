"""Joins the instances that separate tiles found into the instances of one scene.

Every point is owned by one tile, and may be seen by others in their margins. Each of these tiles makes a *claim*
about the point: one of its instances, or none. A point takes its owner's claim. Two claims of different tiles are
the same object when each tile, looking across the seam, puts most of the other's points into its own claim.
Asking both ways keeps touching objects apart even when a tile mistakes the sliver in its margin for part of its own.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stratformer.inference.instances.parts import connected
from stratformer.inference.tiles.spool import ROWS_PER_PAGE, Spool


@dataclass(frozen=True)
class MergedInstances:
    """A scene's instances, by falling score.

    Attributes:
        of_claim: int64 [claims], the instance that each claim became, or -1.
        classes, scores, object_scores: int64 and float32 [instances], as in `SceneInstances`.
    """

    of_claim: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    object_scores: np.ndarray


class InstanceMerger:
    """Collects the claims of one scene's tiles. Memory follows the number of instances, not of points."""

    def __init__(self, scratch: Path | None = None) -> None:
        self._spool = Spool(scratch)
        self._num_rows = 0
        self._tile: list[int] = []  # These three have an entry per claim; the class of "none" is -1.
        self._classes: list[int] = []
        self._scores: list[list[float]] = []

    def add_tile(
        self, rows: np.ndarray, owned: np.ndarray, instances: np.ndarray, classes: np.ndarray, scores: np.ndarray
    ) -> None:
        """Add what one tile found.

        Args:
            rows, owned, instances: per point, its row in the scene (ascending), whether this tile owns it, and its
                instance within the tile or -1.
            classes, scores: per instance of the tile; its query's score and its object score, [M, 2].
        """
        none = len(self._tile)
        self._num_rows = max(self._num_rows, int(rows.max(initial=0)) + 1)
        self._tile += [none] * (len(classes) + 1)
        self._classes += [-1, *classes.tolist()]
        self._scores += [[0.0, 0.0], *scores.tolist()]
        self._spool.append_by_page(row=rows, claim=none + 1 + instances, owned=owned)

    def owners_claims(self, page: int, num_rows: int) -> np.ndarray:
        """int64 [num_rows]: the claim that counts for each row of a page, or -1 for a row in no tile."""
        claims = np.full(num_rows, -1)
        for piece in self._spool.pieces(page):
            claims[piece["row"][piece["owned"]] - page * ROWS_PER_PAGE] = piece["claim"][piece["owned"]]
        return claims

    def merge(self) -> MergedInstances:
        classes, scores = np.array(self._classes, np.int64), np.array(self._scores)
        sizes, views = self._count()
        real = np.flatnonzero((classes >= 0) & (sizes > 0))
        of_claim = np.full(len(classes), -1)
        if not len(real):
            return MergedInstances(of_claim, np.zeros(0, np.int64), *np.zeros((2, 0), np.float32))

        group = np.arange(len(real))
        if links := self._links(views, sizes):
            group = np.unique(connected(links, len(classes))[real], return_inverse=True)[1]
        weighted = [np.bincount(group, column * sizes[real]) for column in scores[real].T]
        group_scores = np.array(weighted) / np.bincount(group, sizes[real])
        points_by_class = np.zeros((group.max() + 1, classes.max() + 1), np.int64)
        np.add.at(points_by_class, (group, classes[real]), sizes[real])
        ranking = np.argsort(-group_scores[0], kind="stable")
        of_claim[real] = np.argsort(ranking)[group]
        group_classes = points_by_class.argmax(axis=1)
        return MergedInstances(of_claim, group_classes[ranking], *group_scores[:, ranking].astype(np.float32))

    def _count(self) -> tuple[np.ndarray, Counter[tuple[int, int]]]:
        """The points that each claim owns, and the points per (owner's claim, another tile's claim)."""
        num_claims = len(self._tile)
        sizes = np.zeros(num_claims, np.int64)
        views: Counter[tuple[int, int]] = Counter()
        for page in self._spool.keys():  # noqa: SIM118
            owners = self.owners_claims(page, min(self._num_rows, ROWS_PER_PAGE))
            sizes += np.bincount(owners + 1, minlength=num_claims + 1)[1:]
            for piece in self._spool.pieces(page):
                seen = np.flatnonzero(~piece["owned"])
                pairs = owners[piece["row"][seen] % ROWS_PER_PAGE] * num_claims + piece["claim"][seen]
                for pair, count in zip(*np.unique(pairs, return_counts=True), strict=True):
                    views[divmod(int(pair), num_claims)] += int(count)
        return sizes, views

    def _links(self, views: Counter[tuple[int, int]], sizes: np.ndarray) -> list[tuple[int, int]]:
        visible: Counter[tuple[int, int]] = Counter()
        for (owner, other), count in views.items():
            visible[owner, self._tile[other]] += count

        def adopts(other: int, owner: int) -> bool:
            return 2 * views[owner, other] > visible[owner, self._tile[other]]

        def is_fragment(owner: int, other: int) -> bool:
            """The other tile sees nearly all of this small piece, and more of the object than its owner does."""
            return views[owner, other] > 0.8 * sizes[owner] and sizes[other] > 2 * sizes[owner]

        return [
            (owner, other)
            for owner, other in views
            if min(self._classes[owner], self._classes[other]) >= 0
            and adopts(other, owner)
            and (adopts(owner, other) or is_fragment(owner, other))
        ]
