import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stratformer.errors import InputError
from stratformer.ops.spatial.voxels import voxel_sample
from tests.ops.geometry_cases import clouds, kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("kernels")


@given(clouds(1), st.sampled_from([0.002, 0.125, 0.3]), st.booleans(), st.booleans())
def test_voxels_follow_the_definition(points, size, with_origin, with_priority):
    xyz = points[0].double().numpy()
    origin = np.array([0.5, -1, 0]) if with_origin else None
    priority = np.random.default_rng(0).integers(0, 4, len(xyz)) if with_priority else None
    members = {}
    for row, point in enumerate(xyz):
        members.setdefault(tuple(np.floor((point - (origin if with_origin else xyz.min(0))) / size)), []).append(row)

    rows, voxel_of_point = voxel_sample(xyz, size, origin, priority)

    assert rows.tolist() == [min(group, key=priority.item if with_priority else None) for group in members.values()]
    assert [np.flatnonzero(voxel_of_point == voxel).tolist() for voxel in range(len(rows))] == list(members.values())


def test_minus_zero_is_in_the_voxel_of_zero():
    assert voxel_sample(np.array([[0.0, 0, 0], [-0.0, 0, 0]]), 1, np.zeros(3))[1].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "voxel_size must be positive"),
        ((np.nan,), "voxel_size must be positive"),
        ((1, np.array([0, np.inf, 0])), "origin"),
        ((1, None, np.zeros(3)), "priority must hold one number"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        voxel_sample(np.zeros((2, 3)), *arguments)
