"""Planes fitted to each point's nearest neighbours, and what they say about the surface there."""

from typing import NamedTuple

import numpy as np
import torch

from stratformer.ops import native
from stratformer.ops.spatial.neighbours import own_neighbours

_SQUARINGS = 6
_RIDGE = np.diag([2e-6, 2e-6, 1e-6])[..., None]


class Planes(NamedTuple):
    """One least-squares plane per point. All arrays are float32.

    Attributes:
        normals: [n, 3] unit vectors that do not point down.
        offsets: [n], how far the point lies above its plane.
        thickness: [n], the neighbours' root mean square distance from the plane.
        spread: [n], their root mean square distance from their centroid.
    """

    normals: np.ndarray
    offsets: np.ndarray
    thickness: np.ndarray
    spread: np.ndarray


def fit_planes(xyz: np.ndarray, count: int) -> Planes:
    """Fits a plane to the ``count`` nearest of float32 ``xyz`` [n, 3] around each point, itself included."""
    neighbours = own_neighbours(xyz, count)
    if native.available():
        points, planes = np.ascontiguousarray(xyz, np.float32), np.empty((len(xyz), 6), np.float32)
        native.call("sf_fit_planes", points, neighbours, *neighbours.shape, planes, torch.get_num_threads())
        return Planes(planes[:, :3], *planes.T[3:])
    # Points come last in every array, because NumPy is slow on many tiny matrices.
    patches = np.stack([axis.take(neighbours.T) - axis for axis in np.ascontiguousarray(xyz.T)])  # [3, count, n]
    centroids = patches.mean(axis=1)
    patches -= centroids[:, None]
    covariance = np.einsum("akn,bkn->abn", patches, patches).astype(np.float64) / neighbours.shape[1]
    return planes_from(covariance, centroids)


def planes_from(covariance: np.ndarray, centroids: np.ndarray) -> Planes:
    """The planes of point sets with `covariance` [3, 3, n], whose `centroids` [3, n] are measured from the point."""
    normals = _thinnest_direction(covariance)
    thickness = np.sqrt(np.einsum("an,abn,bn->n", normals, covariance, normals).clip(min=0))
    columns = normals.T, -(centroids * normals).sum(axis=0), thickness, np.sqrt(np.trace(covariance))
    return Planes(*(column.astype(np.float32) for column in columns))


def _thinnest_direction(covariance: np.ndarray) -> np.ndarray:
    """The eigenvector [3, n] of the least eigenvalue of each matrix [3, 3, n], found as the adjugate's dominant one."""
    # The ridge keeps lines and single points solvable, and gives them the most level of their planes.
    matrix = covariance / np.maximum(np.trace(covariance), np.finfo(float).tiny) + _RIDGE
    power = np.empty(matrix.shape)
    for i, j in np.ndindex(3, 3):
        power[i, j] = matrix[i - 2, j - 2] * matrix[i - 1, j - 1] - matrix[i - 2, j - 1] * matrix[i - 1, j - 2]
    for _ in range(_SQUARINGS):
        power /= np.trace(power)
        power = np.einsum("abn,bcn->acn", power, power)
    vectors = np.take_along_axis(power, np.diagonal(power).argmax(axis=1)[None, None], axis=0)[0]
    return vectors / np.copysign(np.linalg.norm(vectors, axis=0), vectors[2])
