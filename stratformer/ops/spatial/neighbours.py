"""Exact nearest neighbours within scenes."""

from __future__ import annotations

import math
import weakref
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from stratformer.errors import InputError
from stratformer.ops.spatial.coordinates import host_offsets, host_points
from stratformer.ops.spatial.point_tree import PointTree

_own_neighbours: dict[int, np.ndarray] = {}  # by the id of a living array


def knn(
    query_xyz: Tensor, query_offsets: Tensor, key_xyz: Tensor, key_offsets: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """For each query, the k nearest keys of its own scene, nearest first and the lowest row on a tie.

    The work is done on the CPU, in float64. Distances are float64 for float64 queries and otherwise float32.

    Args:
        query_xyz: [Nq, 3], finite, on any device.
        query_offsets: [scenes + 1], from 0 to Nq.
        key_xyz: [Nk, 3], finite, on the same device.
        key_offsets: [scenes + 1], from 0 to Nk.

    Returns:
        int64 rows of `key_xyz` and Euclidean distances (without gradient), each [Nq, k] on the inputs' device.
        Where a scene has fewer than k keys the rest is -1 and inf.
    """
    return radius_neighbours(query_xyz, query_offsets, key_xyz, key_offsets, math.inf, k)


def radius_neighbours(
    query_xyz: Tensor, query_offsets: Tensor, key_xyz: Tensor, key_offsets: Tensor, radius: float, k: int
) -> tuple[Tensor, Tensor]:
    """Like `knn`, among the keys at a distance of at most `radius`."""
    if not isinstance(k, Integral) or k < 0:
        raise InputError(f"k must be an integer of at least 0, got {k!r}")
    if not radius >= 0:
        raise InputError(f"radius must be at least 0, got {radius!r}")
    query_xyz, key_xyz = torch.as_tensor(query_xyz), torch.as_tensor(key_xyz)
    device = query_xyz.device
    if key_xyz.device != device:
        raise InputError(f"query_xyz is on {device} but key_xyz is on {key_xyz.device}; move them to one device")
    queries, keys = host_points(query_xyz, "query_xyz"), host_points(key_xyz, "key_xyz")
    query_bounds = host_offsets(query_offsets, len(queries), "query_offsets")
    key_bounds = host_offsets(key_offsets, len(keys), "key_offsets")
    if len(query_bounds) != len(key_bounds):
        raise InputError(f"the queries have {len(query_bounds) - 1} scenes but the keys have {len(key_bounds) - 1}")

    tree = PointTree(keys, key_bounds)
    same = np.array_equal(query_bounds, key_bounds) and np.array_equal(queries, keys)
    visit = tree.order if same else PointTree(queries, query_bounds).order
    distances = np.empty((len(queries), k))
    rows = tree.nearest(queries, query_bounds, int(k), radius=float(radius), visit=visit, distances=distances)
    dtype = torch.float64 if query_xyz.dtype == torch.float64 else torch.float32
    return torch.from_numpy(rows).to(device, torch.int64), torch.from_numpy(distances).to(device, dtype)


def own_neighbours(xyz: np.ndarray, k: int) -> np.ndarray:
    """int32 [n, min(k, n)]: `knn` among one scene's points. Later calls reuse it, so `xyz` must not be changed."""
    k, rows = min(k, len(xyz)), _own_neighbours.get(id(xyz))
    if rows is None or rows.shape[1] < k:
        tree = PointTree(host_points(xyz), np.array([0, len(xyz)], np.int64))
        rows = _own_neighbours[id(xyz)] = tree.nearest(tree.points, tree.offsets, k, visit=tree.order)
        weakref.finalize(xyz, _own_neighbours.pop, id(xyz), None)
    return np.ascontiguousarray(rows[:, :k])
