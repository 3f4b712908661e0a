import numpy as np

from stratformer.io import PointCloud


def survey_cloud(count=50):
    """Large coordinates in millimetres, and fields of several types."""
    rng = np.random.default_rng(0)
    xyz = np.round(rng.random((count, 3)) * 100 + [650_000, 6_860_000, 30], 3)
    fields = {name: rng.integers(256, size=count).astype(np.uint8) for name in ("red", "green", "blue")}
    fields |= {
        "intensity": rng.random(count).astype(np.float32),
        "classification": rng.integers(1, 7, count).astype(np.uint8),
        "label": rng.integers(-1, 5, count),
        "time": rng.random(count) * 1e9,
    }
    return PointCloud(xyz, fields)


def assert_same_points(actual, expected, atol=0.0):
    np.testing.assert_allclose(actual.xyz, expected.xyz, rtol=0, atol=atol)
    for name, values in expected.fields.items():
        np.testing.assert_array_equal(actual.fields[name].astype(values.dtype), values, err_msg=name)
