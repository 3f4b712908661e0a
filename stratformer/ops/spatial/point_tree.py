"""The spatial index behind farthest point sampling and neighbour search."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np
import torch

from stratformer.ops import native
from stratformer.ops.spatial import plain_tree
from stratformer.ops.spatial.coordinates import offsets_of


class PointTree:
    """One k-d tree per scene over checked host arrays (see `coordinates`). Ties go to the lowest row.

    Attributes:
        order: int64 [N], the rows scene by scene in the order of the tree's leaves.
    """

    def __init__(self, points: np.ndarray, offsets: np.ndarray) -> None:
        self.points, self.offsets = points, offsets
        self.order = np.empty(len(points), dtype=np.int64)
        self._compiled = native.available()
        if self._compiled:
            native.call("sf_tree_order", *self._arguments(), torch.get_num_threads())
        else:
            for begin, end in pairwise(offsets):
                self.order[begin:end] = begin + plain_tree.spatial_order(points[begin:end])

    def farthest(self, counts: np.ndarray) -> np.ndarray:
        """The first `counts[b]` farthest point picks of each scene b, as int64 rows."""
        starts = offsets_of(counts)
        picks = np.empty(starts[-1], dtype=np.int64)
        if self._compiled:
            native.call("sf_farthest_point_sample", *self._arguments(), starts, picks, torch.get_num_threads())
            return picks
        for (begin, end), start, count in zip(pairwise(self.offsets), starts[:-1], counts, strict=True):
            if count:
                scene = self.points[begin:end], self.order[begin:end] - begin
                picks[start : start + count] = begin + plain_tree.farthest_points(*scene, count)
        return picks

    def nearest(
        self,
        queries: np.ndarray,
        query_offsets: np.ndarray,
        k: int,
        *,
        radius: float = math.inf,
        visit: np.ndarray | None = None,
        labels: np.ndarray | None = None,
        distances: np.ndarray | None = None,
    ) -> np.ndarray:
        """int32 [queries, k]: the nearest rows within `radius` in each query's scene, then -1.

        Args:
            queries: contiguous float64 [queries, 3].
            visit: an order of the queries, scene by scene, in which neighbours follow each other. Only for speed.
            labels: int64 [N], returned in place of the rows.
            distances: float64 [queries, k], to be filled with the distances, then inf.
        """
        rows = np.empty((len(queries), k), dtype=np.int32)
        limit = min(radius * radius, float(np.finfo(np.float64).max))
        if self._compiled:
            search = queries, query_offsets, visit, k, limit, labels
            native.call("sf_nearest", *self._arguments(), *search, rows, distances, torch.get_num_threads())
            return rows
        squares = np.full(rows.shape, np.inf)
        rows.fill(-1)
        for (begin, end), (first, last) in zip(pairwise(self.offsets), pairwise(query_offsets), strict=True):
            if k and begin < end and first < last:
                found, squares[first:last] = plain_tree.nearest(queries[first:last], self.points[begin:end], k, limit)
                names = np.arange(begin, end) if labels is None else labels[begin:end]
                rows[first:last] = np.append(names, -1)[found]
        if distances is not None:
            np.sqrt(squares, out=distances)
        return rows

    def _arguments(self) -> tuple[np.ndarray, np.ndarray, int, np.ndarray]:
        return self.points, self.offsets, len(self.offsets) - 1, self.order
