import numpy as np

from stratformer.data.features.patch import Patch
from stratformer.data.points import Points


def test_each_point_gets_the_figures_of_its_voxel():
    rng = np.random.default_rng(0)
    floor, wall, bush = rng.random((3, 400, 3))
    floor[:, 2], wall[:, 0] = 0.5, 0.5
    xyz = 2 * np.concatenate([floor, wall + np.array([1, 0, 0]), bush - 5, [[1e5, 0.5, 0.5]]])
    returns = np.ones((len(xyz), 3), np.float32)
    returns[800:1000] = 0
    values = Patch().measure(Points(xyz, {"returns": returns}), 2.0)
    assert len(np.unique(values, axis=0)) == 4
    count, roughness, level, _, first, *_ = values[::400].T
    np.testing.assert_allclose(np.exp(2 * count), [400, 400, 400, 1], rtol=1e-5)
    np.testing.assert_allclose(
        np.sinh(roughness) / 40, [0, 0, np.linalg.eigvalsh(np.cov(bush.T))[0] ** 0.5, 0], atol=0.01
    )
    np.testing.assert_allclose(level[[0, 1, 3]], [1, -1, 0], atol=1e-3)
    np.testing.assert_allclose(first, [0, 0, -1, 0])
