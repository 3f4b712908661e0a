import numpy as np
import pytest
from scipy.spatial import cKDTree

from stratformer.data.features.local_shape import fit_planes
from tests.ops.geometry_cases import kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("kernels")


def test_planes_match_an_eigendecomposition():
    xyz = (np.random.default_rng(0).normal(size=(300, 3)) * [1, 1, 0.05] @ [[1, 0, 0.5], [0, 1, -1], [0, 0, 1]]).astype(
        "f"
    )
    patches = xyz[cKDTree(xyz).query(xyz, k=12)[1]].astype(float)
    values, vectors = np.linalg.eigh([np.cov(patch.T, bias=True) for patch in patches])
    normals = vectors[:, :, 0] * np.sign(vectors[:, 2:, 0])
    distinct = values[:, 0] < 0.8 * values[:, 1]  # otherwise no one direction is the thinnest
    planes = fit_planes(xyz, 12)
    assert distinct.mean() > 0.9
    np.testing.assert_allclose(planes.normals[distinct], normals[distinct], atol=1e-3)
    np.testing.assert_allclose(
        planes.offsets[distinct], ((xyz - patches.mean(1)) * normals).sum(1)[distinct], atol=1e-3
    )
    np.testing.assert_allclose(planes.thickness, np.sqrt(values[:, 0]), rtol=1e-2)
    np.testing.assert_allclose(planes.spread, np.sqrt(values.sum(1)), rtol=1e-4)


@pytest.mark.parametrize("xyz", [[[1, 2, 3]], [[0, 0, 0]] * 5, [[x, x, 0] for x in range(20)]])
def test_points_and_level_lines_get_a_level_plane(xyz):
    planes = fit_planes(np.float32(xyz), 8)
    np.testing.assert_allclose(planes.normals, [[0, 0, 1]] * len(xyz), atol=1e-4)
    np.testing.assert_allclose([planes.offsets, planes.thickness], 0, atol=1e-4)
