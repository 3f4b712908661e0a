"""Connected parts of labelled points."""

import numpy as np
import torch
from scipy.sparse import coo_matrix, csr_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from stratformer.ops.spatial.neighbours import knn
from stratformer.ops.spatial.voxels import voxel_sample

_PATCH_NEIGHBOURS = 9


def connected_parts(xyz: np.ndarray, distance: float) -> list[np.ndarray]:
    """The rows of each set of points [n, 3] that steps of at most `distance` connect."""
    # A list of all close pairs is quadratic when the distance spans many voxels. Points of one cell are always within
    # the distance of each other, so only pairs of nearby cells that nothing has joined yet need a closer look.
    xyz = xyz.astype(np.float64)
    first_rows, cell = voxel_sample(xyz, distance / 2)
    tree = cKDTree(xyz[first_rows])
    part = _components(tree.query_pairs(distance, output_type="ndarray"), len(first_rows))
    nearby = tree.query_pairs(distance * (1 + 3**0.5), output_type="ndarray")
    members = _rows_by_label(cell)
    joins = [
        (part[a], part[b])
        for a, b in nearby[part[nearby[:, 0]] != part[nearby[:, 1]]]
        if cKDTree(xyz[members[a]]).query(xyz[members[b]])[0].min() <= distance
    ]
    return _rows_by_label(_components(np.array(joins, dtype=np.int64).reshape(-1, 2), part.max() + 1)[part][cell])


def source_rows_without_specks(xyz: np.ndarray, labels: np.ndarray, min_size: int) -> np.ndarray:
    """For each of n points, the row whose label it should have: its own, or the nearest outside any speck.

    A speck is a patch of under `min_size` points of one label. Patches follow nearest neighbours, not a distance,
    so that thinly sampled objects stay whole. Where all is specks, nothing changes.
    """
    source = np.arange(len(xyz))
    if min_size <= 1 or len(xyz) < min_size:
        return source
    neighbours = _neighbours(xyz)
    patch = _patches(neighbours, labels)
    speck = np.bincount(patch)[patch] < min_size
    if speck.any() and not speck.all():
        # Neighbours come nearest first, so only a point with none outside the specks needs a second search.
        outside, rows = ~speck[neighbours[speck]], np.flatnonzero(speck)
        source[rows] = neighbours[rows, outside.argmax(axis=1)]
        if len(inner := rows[~outside.any(axis=1)]):
            source[inner] = np.flatnonzero(~speck)[_nearest(xyz[inner], xyz[~speck], 1)[:, 0]]
    return source


def count_patches(xyz: np.ndarray, chosen: np.ndarray, min_size: int) -> int:
    """The number of patches of at least `min_size` points among those where `chosen` [n] holds."""
    return int(np.count_nonzero(np.bincount(_patches(_neighbours(xyz), chosen)[chosen]) >= min_size))


def _neighbours(xyz: np.ndarray) -> np.ndarray:
    return _nearest(xyz, xyz, min(_PATCH_NEIGHBOURS, len(xyz)))


def _patches(neighbours: np.ndarray, labels: np.ndarray) -> np.ndarray:
    count, each = neighbours.shape
    links = np.where(labels[neighbours] == labels[:, None], neighbours, np.arange(count)[:, None]).ravel()
    graph = csr_matrix((np.ones(len(links)), links, np.arange(count + 1) * each), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def _nearest(queries: np.ndarray, keys: np.ndarray, k: int) -> np.ndarray:
    query_offsets, key_offsets = torch.tensor([0, len(queries)]), torch.tensor([0, len(keys)])
    return knn(torch.from_numpy(queries), query_offsets, torch.from_numpy(keys), key_offsets, k)[0].numpy()


def _components(edges: np.ndarray, size: int) -> np.ndarray:
    graph = coo_matrix((np.ones(len(edges), dtype=bool), (edges[:, 0], edges[:, 1])), shape=(size, size))
    return connected_components(graph, directed=False)[1]


def _rows_by_label(labels: np.ndarray) -> list[np.ndarray]:
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
