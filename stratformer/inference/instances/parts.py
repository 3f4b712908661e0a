"""Connected parts of labelled points."""

from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from stratformer.ops import native
from stratformer.ops.spatial.coordinates import host_points
from stratformer.ops.spatial.neighbours import own_neighbours
from stratformer.ops.spatial.point_tree import PointTree
from stratformer.ops.spatial.voxels import voxel_sample

_PATCH_NEIGHBOURS = 9


def connected_parts(xyz: np.ndarray, distance: float) -> np.ndarray:
    """Numbers the sets of points [n, 3] that steps of at most `distance` connect."""
    # A list of all close pairs is quadratic when the distance spans many voxels. Points of one cell are always within
    # the distance of each other, so only pairs of nearby cells that nothing has joined yet need a closer look.
    xyz = xyz.astype(np.float64)
    first_rows, cell = voxel_sample(xyz, distance / 2)
    tree = cKDTree(xyz[first_rows])
    part = connected(tree.query_pairs(distance, output_type="ndarray"), len(first_rows))
    nearby = tree.query_pairs(distance * (1 + 3**0.5), output_type="ndarray")
    members = rows_of_each(cell)
    joins = [
        (part[a], part[b])
        for a, b in nearby[part[nearby[:, 0]] != part[nearby[:, 1]]]
        if cKDTree(xyz[members[a]]).query(xyz[members[b]])[0].min() <= distance
    ]
    return connected(joins, part.max() + 1)[part][cell]


def source_rows_without_specks(xyz: np.ndarray, labels: np.ndarray, min_size: int) -> np.ndarray:
    """For each of n points, the row whose label it should have: its own, or the nearest outside any speck.

    A speck is a patch of under `min_size` points of one label. Patches follow nearest neighbours, not a distance,
    so that thinly sampled objects stay whole. Where all is specks, nothing changes.
    """
    source = np.arange(len(xyz))
    if min_size <= 1 or len(xyz) < min_size:
        return source
    neighbours = own_neighbours(xyz, _PATCH_NEIGHBOURS)
    patch = _patches(neighbours, labels)
    speck = np.bincount(patch)[patch] < min_size
    if speck.any() and not speck.all():
        # Neighbours come nearest first, so only a point with none outside the specks needs a second search.
        outside, rows = ~speck[neighbours[speck]], np.flatnonzero(speck)
        source[rows] = neighbours[rows, outside.argmax(axis=1)]
        if len(inner := rows[~outside.any(axis=1)]):
            others = np.flatnonzero(~speck)
            tree = PointTree(host_points(xyz[others]), np.array([0, len(others)]))
            source[inner] = tree.nearest(host_points(xyz[inner]), np.array([0, len(inner)]), 1, labels=others)[:, 0]
    return source


def count_patches(xyz: np.ndarray, chosen: np.ndarray, min_size: int) -> int:
    """The number of patches of at least `min_size` points among those where `chosen` [n] holds."""
    patches = _patches(own_neighbours(xyz, _PATCH_NEIGHBOURS), chosen)
    return int(np.count_nonzero(np.bincount(patches[chosen]) >= min_size))


def _patches(neighbours: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A number for each set of points that links between neighbours of one label connect."""
    if not native.available():
        rows, columns = np.nonzero(labels[neighbours] == labels[:, None])
        return connected(np.column_stack([rows, neighbours[rows, columns]]), len(labels))
    patches = np.empty(len(labels), np.int64)
    native.call("sf_patches", neighbours, labels.astype(np.int64), *neighbours.shape, patches)
    return patches


def connected(pairs: Any, size: int) -> np.ndarray:
    """The number of the part, from 0 up, that each of `size` things lies in once the `pairs` [n, 2] are joined."""
    ends = np.asarray(pairs, np.int64).reshape(-1, 2).T
    return connected_components(coo_array((np.ones(len(pairs), bool), tuple(ends)), (size, size)), directed=False)[1]


def rows_of_each(labels: np.ndarray) -> list[np.ndarray]:
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
