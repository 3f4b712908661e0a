"""From the cells of points to the query and key lists of an attention pattern."""

from __future__ import annotations

import numpy as np

from stratformer.ops import native
from stratformer.ops.spatial.coordinates import offsets_of
from stratformer.ops.spatial.voxels import label_cells


def rows_by_label(labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Offsets [count + 1] and rows [N]: for each of the int64 labels 0..count-1 its rows, ascending."""
    offsets = offsets_of(np.bincount(labels, minlength=count))
    if not native.available():
        return offsets, np.argsort(labels, kind="stable")
    rows = np.empty(len(labels), dtype=np.int64)
    native.call("sf_rows_by_label", labels, len(labels), offsets, count, rows)
    return offsets, rows


def stratified_groups(
    small_cells: np.ndarray, large_cells: np.ndarray, offsets: np.ndarray, sparse_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Query offsets, query rows, key offsets and key rows of stratified windows.

    A group is the points that share both cells. Its keys are all points of its small cell, followed by the sparse
    points of its large cell that lie in another small cell.

    Args:
        small_cells, large_cells: int64 [N, 3].
        offsets: of the scenes.
        sparse_rows: int64, ascending.
    """
    small, small_firsts = label_cells(small_cells, offsets)
    large, large_firsts = label_cells(large_cells, offsets)
    group, group_firsts = label_cells(np.column_stack([small, large, large]))
    dense_offsets, dense_rows = rows_by_label(small, len(small_firsts))
    sparse_offsets, by_cell = rows_by_label(large[sparse_rows], len(large_firsts))
    lists = small[group_firsts], dense_offsets, dense_rows, large[group_firsts], sparse_offsets, sparse_rows[by_cell]
    join = _join_compiled if native.available() else _join_plain
    return *rows_by_label(group, len(group_firsts)), *join(small, *lists)


def _join_compiled(small: np.ndarray, *lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    group_small, dense_offsets, _, group_large, sparse_offsets, _ = lists
    capacity = np.diff(dense_offsets)[group_small].sum() + np.diff(sparse_offsets)[group_large].sum()
    key_offsets, key_rows = np.empty(len(group_small) + 1, dtype=np.int64), np.empty(capacity, dtype=np.int64)
    native.call("sf_stratified_keys", small, *lists, len(group_small), key_offsets, key_rows)
    return key_offsets, key_rows[: key_offsets[-1]].copy()


def _join_plain(small: np.ndarray, *lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dense_group, dense_keys = _expand(*lists[:3])
    sparse_group, sparse_keys = _expand(*lists[3:])
    elsewhere = small[sparse_keys] != lists[0][sparse_group]
    key_offsets, order = rows_by_label(np.concatenate([dense_group, sparse_group[elsewhere]]), len(lists[0]))
    return key_offsets, np.concatenate([dense_keys, sparse_keys[elsewhere]])[order]


def _expand(cell_of_group: np.ndarray, offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (group, row of the group's cell)."""
    sizes = np.diff(offsets)[cell_of_group]
    group = np.repeat(np.arange(len(sizes)), sizes)
    return group, rows[np.arange(len(group)) + (offsets[cell_of_group] - offsets_of(sizes)[:-1])[group]]
