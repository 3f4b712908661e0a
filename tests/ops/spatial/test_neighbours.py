import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stratformer.errors import InputError
from stratformer.ops import farthest_point_sample, knn, radius_neighbours
from stratformer.ops.spatial.neighbours import own_neighbours
from tests.ops.geometry_cases import SHAPES, cloud, clouds, kernels, nearest_by_definition  # noqa: F401

pytestmark = pytest.mark.usefixtures("kernels")


def assert_follows_definition(queries, keys, k, radius=math.inf):
    rows, distances = radius_neighbours(*queries, *keys, radius, k)
    expected_rows, expected_distances = nearest_by_definition(*queries, *keys, k, radius)
    assert torch.equal(rows, expected_rows)
    assert torch.equal(distances, expected_distances.to(queries[0].dtype))


@given(clouds(2), clouds(2), st.sampled_from([0, 1, 3, 16, 34, 100, 400]), st.sampled_from([math.inf, 0.25, 0]))
def test_neighbours_follow_the_definition(queries, keys, k, radius):
    assert_follows_definition(queries, keys, k, radius)


@given(clouds(), st.integers(1, 40), st.sampled_from([math.inf, 0.25, 0.003]))
def test_neighbours_within_one_cloud_follow_the_definition(points, k, radius):
    assert_follows_definition(points, points, k, radius)


@pytest.mark.parametrize("shape", SHAPES)
def test_neighbours_follow_the_definition_in_a_deep_tree(shape):
    assert_follows_definition(cloud(shape, [150], seed=1), cloud(shape, [4500]), 16)


def test_a_scene_with_too_few_keys_is_filled_with_minus_one_and_infinity():
    keys = torch.tensor([[3.0, 4, 0], [0, 0, 1], [9, 9, 9]], requires_grad=True)
    rows, distances = knn(torch.zeros(2, 3), torch.tensor([0, 1, 2, 2]), keys, torch.tensor([0, 2, 2, 3]), 3)
    assert rows.tolist() == [[1, 0, -1], [-1, -1, -1]]
    assert distances.tolist() == [[1, 5, math.inf], [math.inf] * 3]


def test_georeferenced_float64_keeps_its_precision():
    xyz, offsets = cloud("cube", [200])
    far = xyz.double() * 0.01 + 6e6, offsets
    assert_follows_definition(far, far, 5)


def test_many_copies_of_one_point_are_not_compared_pair_by_pair():
    xyz, offsets = torch.ones(60_000, 3), torch.tensor([0, 60_000])
    assert (knn(xyz, offsets, xyz, offsets, 3)[0] == torch.arange(3)).all()


def test_threads_do_not_change_the_result(kernels):  # noqa: F811
    if kernels == "plain":
        pytest.skip("has no threads")
    xyz, offsets = cloud("clusters", [20_000])
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append((knn(xyz, offsets, xyz, offsets, 4)[0], farthest_point_sample(xyz, offsets, [999])))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_results_are_on_the_device_of_the_input():
    xyz, offsets = (tensor.cuda() for tensor in cloud("cube", [50]))
    results = *knn(xyz, offsets, xyz, offsets, 3), farthest_point_sample(xyz, offsets, offsets[1:])
    assert all(result.device == xyz.device for result in results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": -1}, "k must be an integer"),
        ({"k": 2.5}, "k must be an integer"),
        ({"radius": math.nan}, "radius must be at least 0"),
        ({"key_offsets": torch.tensor([0, 1, 4])}, "the queries have 1 scenes but the keys have 2"),
        ({"query_offsets": torch.tensor([0, 3])}, "query_offsets must"),
        ({"key_xyz": torch.full((4, 3), math.nan)}, "key_xyz has 4 rows that are not finite"),
        ({"key_xyz": torch.zeros(4, 3, device="meta")}, "key_xyz is on meta"),
    ],
)
def test_bad_input_is_named(change, message):
    xyz, offsets = cloud("cube", [4])
    good = {"query_xyz": xyz, "query_offsets": offsets, "key_xyz": xyz, "key_offsets": offsets, "radius": 1, "k": 2}
    with pytest.raises(InputError, match=message):
        radius_neighbours(**good | change)


def test_own_neighbours_are_those_of_knn_and_are_forgotten_with_their_points():
    offsets = torch.tensor([0, 50])
    for seed in range(5):  # Each array may get the id of the last.
        xyz = np.random.default_rng(seed).integers(0, 4, (50, 3)).astype(np.float32)
        for k in (5, 12, 3, 60):
            np.testing.assert_array_equal(own_neighbours(xyz, k), knn(xyz, offsets, xyz, offsets, min(k, 50))[0])
        del xyz
