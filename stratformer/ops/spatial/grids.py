"""Levels of a sparse voxel grid: which voxels merge into the next level, and which touch each other."""

from __future__ import annotations

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch

from stratformer.errors import InputError
from stratformer.ops import native
from stratformer.ops.spatial.coordinates import host_cells, host_offsets
from stratformer.ops.spatial.voxels import label_cells
from stratformer.ops.spatial.window_groups import rows_by_label

_AXIS_BITS = 21
_AXIS_STEPS = np.array([1 << 2 * _AXIS_BITS, 1 << _AXIS_BITS, 1])


class GridPooling(NamedTuple):
    """M coarse voxels, in the order of their first children among the N finer rows."""

    cells: np.ndarray  # int64 [M, 3]
    offsets: np.ndarray  # int64 [scenes + 1]
    parents: np.ndarray  # int64 [N]
    children: np.ndarray  # int32 [M, at least stride ** 3]: ascending, then -1, as `neighbour_max` takes them

    def mean(self, values: np.ndarray) -> np.ndarray:
        """[N, C] -> [M, C]: the plain mean over each voxel's children, summed in float64."""
        sums = np.column_stack([np.bincount(self.parents, column, len(self.cells)) for column in values.T])
        return (sums / np.bincount(self.parents)[:, None]).astype(values.dtype)


def grid_pool(cells: np.ndarray, offsets: np.ndarray, stride: int = 2) -> GridPooling:
    """Merge the rows of a scene that share `cells // stride`. A stride of 1 merges rows that lie in one voxel."""
    if stride < 1:
        raise InputError(f"stride must be at least 1, got {stride}")
    coarse, offsets = host_cells(cells) // stride, host_offsets(offsets, len(cells))
    parents, first_rows = label_cells(coarse, offsets)
    starts, rows = rows_by_label(parents, len(first_rows))
    children = np.full((len(first_rows), np.diff(starts).max(initial=stride**3)), -1, dtype=np.int32)
    owners = parents[rows]
    children[owners, np.arange(len(rows)) - starts[owners]] = rows
    return GridPooling(coarse[first_rows], np.searchsorted(first_rows, offsets), parents, children)


def voxel_neighbours(cells: np.ndarray, offsets: np.ndarray, size: int = 3) -> np.ndarray:
    """The table of `sparse_conv`, int32 [N, size ** 3].

    Column (i * size + j) * size + k holds the row of the same scene at `cell + (i, j, k) - size // 2`, or -1.
    The cells of a scene must be distinct.
    """
    if size not in (1, 3, 5, 7):
        raise InputError(f"size must be 1, 3, 5 or 7, got {size!r}")
    # With this margin, a step beyond the end of one axis never reaches an occupied key.
    keys = (host_cells(cells, 2**_AXIS_BITS - size) + size // 2) @ _AXIS_STEPS
    table = np.empty((len(keys), size**3), dtype=np.int32)
    for begin, end in pairwise(host_offsets(offsets, len(keys))):
        rows = begin + np.argsort(keys[begin:end])
        ordered = keys[rows]
        if len(repeats := np.flatnonzero(ordered[1:] == ordered[:-1])):
            first, second = sorted(rows[repeats[0] : repeats[0] + 2])
            raise InputError(f"rows {first} and {second} lie in one voxel; merge such rows with grid_pool(stride=1)")
        if native.available():
            native.call("sf_voxel_neighbours", ordered, rows, len(rows), size, table, torch.get_num_threads())
        else:
            _fill_plain(ordered, rows, size, table)
    return table


def _fill_plain(keys: np.ndarray, rows: np.ndarray, size: int, table: np.ndarray) -> None:
    for column, step in enumerate(product(range(-(size // 2), size // 2 + 1), repeat=3)):
        wanted = keys + _AXIS_STEPS @ step
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        table[rows, column] = np.where(keys[found] == wanted, rows[found], -1)
