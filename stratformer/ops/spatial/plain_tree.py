"""Exact sampling and neighbour search on one scene in NumPy, for installations without the compiled library.

Points are cut into compact buckets, and a bucket whose bounding box is too far away is never opened. Rounding is
monotonic, so the computed distance to a box never exceeds that to a point in it and nothing is missed.
"""

from __future__ import annotations

import numpy as np

_SEARCH_BUCKET = 64
_SAMPLING_BUCKET = 256
_MAX_MATRIX = 2**22


def spatial_order(points: np.ndarray) -> np.ndarray:
    """A permutation in which aligned runs of rows are the cells of a k-d tree."""
    order = np.arange(len(points))
    pending = [(0, len(points))]
    while pending:
        begin, end = pending.pop()
        if end - begin <= _SEARCH_BUCKET:
            continue
        unit = _SAMPLING_BUCKET if end - begin > _SAMPLING_BUCKET else _SEARCH_BUCKET
        half = -(-(end - begin) // unit) // 2 * unit
        rows = order[begin:end]
        part = points[rows]
        order[begin:end] = rows[np.argpartition(part[:, np.ptp(part, axis=0).argmax()], half)]
        pending += [(begin, begin + half), (begin + half, end)]
    return order


def farthest_points(points: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """The first `count` picks of farthest point sampling from row 0."""
    buckets = _Buckets(points, order, _SAMPLING_BUCKET)
    gap = np.where(buckets.real, np.inf, -1)  # squared distance to the picks; -1 once picked
    best_gap, best_row = gap.max(axis=1), buckets.rows[:, 0].copy()
    slot_of_row = np.empty(len(points), dtype=np.int64)
    slot_of_row[buckets.rows[buckets.real]] = np.flatnonzero(buckets.real)
    picks = np.empty(count, dtype=np.int64)
    for index in range(count):
        row = picks[index] = best_row[best_gap == best_gap.max()].min()
        gap.flat[slot_of_row[row]] = -1
        point = points[row][:, None]
        reached = buckets.box_distances(point, point) < best_gap
        reached[slot_of_row[row] // _SAMPLING_BUCKET] = True
        opened = np.flatnonzero(reached)
        gaps = gap[opened] = np.minimum(gap[opened], _square_norm(buckets.xyz[:, opened] - point[:, None]))
        best_gap[opened], best_row[opened] = gaps.max(axis=1), buckets.rows[opened, gaps.argmax(axis=1)]
    return picks


def nearest(queries: np.ndarray, keys: np.ndarray, k: int, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """Rows and squared distances, [queries, k], of the nearest keys at a squared distance of at most `limit`."""
    rows = np.full((len(queries), k), -1, dtype=np.int32)
    squares = np.full((len(queries), k), np.inf)
    useful = _without_surplus_copies(keys, k)
    buckets = _Buckets(keys, useful[spatial_order(keys[useful])], _SEARCH_BUCKET)
    order = spatial_order(queries)
    for begin in range(0, len(order), _SEARCH_BUCKET):
        chunk = order[begin : begin + _SEARCH_BUCKET]
        candidates = buckets.candidates(queries[chunk].T, min(k, len(useful)), limit)
        for part in np.array_split(chunk, 1 + len(chunk) * len(candidates) // _MAX_MATRIX):
            query, rank, key, square = _select(_square_distances(queries[part].T, keys[candidates].T), k, limit)
            rows[part[query], rank], squares[part[query], rank] = candidates[key], square
    return rows, squares


class _Buckets:
    """Consecutive runs of `order`, each with its rows ascending, filled up to one size with repeats."""

    def __init__(self, points: np.ndarray, order: np.ndarray, size: int) -> None:
        self.rows = np.sort(np.pad(order, (0, -len(order) % size), mode="edge").reshape(-1, size), axis=1)
        self.real = np.diff(self.rows, axis=1, prepend=-1) > 0
        self.xyz = np.ascontiguousarray(points.T[:, self.rows])  # [3, buckets, size]
        self.low, self.high = self.xyz.min(axis=2), self.xyz.max(axis=2)

    def box_distances(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Squared distances from a box, given as two [3, 1] corners, to each bucket."""
        return _square_norm(np.maximum(np.maximum(self.low - high, low - self.high), 0))

    def candidates(self, queries: np.ndarray, k: int, limit: float) -> np.ndarray:
        """Ascending rows that include the k nearest, within `limit`, of each of the [3, n] queries."""
        to_chunk = self.box_distances(queries.min(axis=1, keepdims=True), queries.max(axis=1, keepdims=True))
        closest = np.argsort(to_chunk)[: max(k // _SEARCH_BUCKET + 2, int((to_chunk == 0).sum()))]
        sample = self.xyz[:, closest][:, self.real[closest]]
        bound = np.minimum(np.partition(_square_distances(queries, sample), k - 1, axis=1)[:, k - 1], limit)
        near = np.flatnonzero(to_chunk <= bound.max())
        outside = np.maximum(
            self.low[:, None, near] - queries[..., None], queries[..., None] - self.high[:, None, near]
        )
        near = near[(_square_norm(np.maximum(outside, 0)) <= bound[:, None]).any(axis=0)]
        return np.sort(self.rows[near][self.real[near]])


def _select(squares: np.ndarray, k: int, limit: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """(row, rank in the row, column, value) of the k smallest entries up to `limit` of each row; ties go left."""
    wanted = squares <= limit
    if squares.shape[1] > k:
        wanted &= squares <= np.partition(squares, k - 1, axis=1)[:, k - 1 : k]
    row, column = np.nonzero(wanted)
    column = column[np.lexsort((squares[row, column], row))]
    rank = np.arange(len(row)) - np.searchsorted(row, row)
    row, rank, column = row[rank < k], rank[rank < k], column[rank < k]
    return row, rank, column, squares[row, column]


def _without_surplus_copies(points: np.ndarray, k: int) -> np.ndarray:
    """Rows left when only the first k copies of each point are kept: no search can return the others."""
    order = np.lexsort(points.T)
    surplus = np.zeros(len(order), dtype=bool)
    surplus[k:] = (points[order[k:]] == points[order[:-k]]).all(axis=1)
    return order[~surplus]


def _square_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between [3, n] and [3, m] points. Axis by axis, which keeps the temporaries in the cache."""
    total = np.zeros((first.shape[1], second.shape[1]))
    for axis in range(3):
        difference = np.subtract.outer(first[axis], np.ascontiguousarray(second[axis]))
        total += np.square(difference, out=difference)
    return total


def _square_norm(vectors: np.ndarray) -> np.ndarray:
    """Over axis 0, in the order of operations of the compiled code."""
    squares = vectors * vectors
    return squares[0] + squares[1] + squares[2]
