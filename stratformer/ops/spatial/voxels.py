"""Grouping points by grid cell, at a cost that follows the number of points and never their extent."""

from __future__ import annotations

import math

import numpy as np

from stratformer.errors import InputError
from stratformer.ops import native
from stratformer.ops.spatial.coordinates import host_points


def voxel_sample(
    xyz: np.ndarray, voxel_size: float, origin: np.ndarray | None = None, priority: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Choose one point in each occupied cell of the grid floor((xyz - origin) / voxel_size), computed in float64.

    Args:
        xyz: [N, 3], finite.
        origin: [3], by default the per-axis minimum.
        priority: [N]. A voxel is represented by its point of lowest priority, and of lowest row among equals.

    Returns:
        int64 [V], the row that represents each voxel, and int64 [N], the voxel of each point. Voxels are numbered
        in the order of their first points.
    """
    points = host_points(xyz)
    if not 0 < voxel_size < math.inf:
        raise InputError(f"voxel_size must be positive and finite, got {voxel_size!r}")
    corner = lowest_corner(points) if origin is None else host_points(np.reshape(origin, (1, -1)), "origin")
    cells = (points - corner if corner.any() else points) / voxel_size
    np.floor(cells, out=cells)
    cells += 0.0  # turns -0.0 into 0.0, so that equal cells have equal bits; bits cannot overflow as a cast would
    voxel_of_point, rows = label_cells(cells.view(np.int64))
    if priority is not None:
        rows = _lowest_priority(voxel_of_point, rows, np.asarray(priority))
    return rows, voxel_of_point


def label_cells(cells: np.ndarray, offsets: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct rows of integer [N, 3] `cells` in order of appearance, apart for each scene of `offsets`.

    Returns:
        int64 [N], the label of each row, and int64 [labels], the first row of each label.
    """
    if cells.ndim != 2 or cells.shape[1] != 3:
        raise InputError(f"cells must have shape [N, 3], got {list(cells.shape)}")
    cells = np.ascontiguousarray(cells, dtype=np.int64)
    offsets = np.array([0, len(cells)], dtype=np.int64) if offsets is None else offsets
    if not native.available():
        return _label_by_sorting(np.column_stack([cells, np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))]))
    labels, first_rows, count = np.empty(len(cells), np.int64), np.empty(len(cells), np.int64), np.zeros(1, np.int64)
    native.call("sf_label_cells", cells, offsets, len(offsets) - 1, labels, first_rows, count)
    return labels, first_rows[: count[0]].copy()


def lowest_corner(points: np.ndarray) -> np.ndarray:
    """The per-axis minimum of [N, 3] points in float64. NumPy is ten times faster at this column by column."""
    return np.array([column.min(initial=np.inf) for column in points.T], dtype=np.float64)


def _label_by_sorting(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort(keys.T)
    starts_run = np.ones(len(keys), dtype=bool)
    starts_run[1:] = (keys[order[1:]] != keys[order[:-1]]).any(axis=1)
    first_rows, label_of_run = np.unique(order[starts_run], return_inverse=True)
    labels = np.empty(len(keys), dtype=np.int64)
    labels[order] = label_of_run[np.cumsum(starts_run) - 1]
    return labels, first_rows


def _lowest_priority(labels: np.ndarray, first_rows: np.ndarray, priority: np.ndarray) -> np.ndarray:
    if priority.shape != labels.shape or np.isnan(priority).any():
        raise InputError(f"priority must hold one number, not NaN, for each of the {len(labels)} points")
    lowest = priority[first_rows]
    np.minimum.at(lowest, labels, priority)
    winners = np.flatnonzero(priority == lowest[labels])
    rows = np.full(len(first_rows), len(labels), dtype=np.int64)
    np.minimum.at(rows, labels[winners], winners)
    return rows
