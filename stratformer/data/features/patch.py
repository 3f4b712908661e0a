"""What a coarse voxel loses when one point stands for it: the shape and the returns of all its points."""

import itertools

import numpy as np

from stratformer.data.features.base import Feature
from stratformer.data.features.local_shape import planes_from
from stratformer.data.points import Points
from stratformer.ops.spatial.voxels import label_cells


class Patch(Feature):
    """The count, roughness, steepness and spread of a voxel's points, and their mean `returns`, if any."""

    channels = 7

    def reach(self, voxel_size: float) -> float:
        return voxel_size

    def measure(self, points: Points, voxel_size: float) -> np.ndarray:
        position = points.xyz / voxel_size
        cells = np.floor(position)
        voxel_of_point, _ = label_cells(cells.astype(np.int64))
        counts = np.bincount(voxel_of_point)

        def mean(values: np.ndarray) -> np.ndarray:
            return np.bincount(voxel_of_point, values) / counts

        within = np.subtract(position.T, cells.T, order="C")
        centroids = np.stack([mean(axis) for axis in within])
        covariance = np.empty((3, 3, len(counts)))
        for i, j in itertools.combinations_with_replacement(range(3), 2):
            covariance[i, j] = covariance[j, i] = mean(within[i] * within[j]) - centroids[i] * centroids[j]
        covariance[np.diag_indices(3)] += 1e-9  # outweighs rounding, which could leave a single point's negative
        planes = planes_from(covariance, centroids)
        has_plane = counts > 3
        shape = np.arcsinh(40 * planes.thickness) * has_plane, (2 * planes.normals[:, 2] - 1) * has_plane
        returns = points.attributes.get("returns")
        shares = np.zeros((3, len(counts))) if returns is None else [2 * mean(column) - 2 for column in returns.T]
        table = np.stack([np.log(counts) / 2, *shape, 3 * planes.spread, *shares], axis=1, dtype=np.float32)
        return table.take(voxel_of_point, axis=0)
