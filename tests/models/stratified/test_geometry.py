import pickle
from dataclasses import asdict
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stratformer.errors import InputError
from stratformer.geometry.windows import StratifiedWindows, SwinWindows
from stratformer.models.backbones.stratified.geometry import GeometryBuilder
from tests.ops.geometry_cases import cloud, clouds, farthest_by_definition, kernels, nearest_by_definition  # noqa: F401

pytestmark = pytest.mark.usefixtures("kernels")
# A power of two, so that the lattice clouds lie exactly on window borders.
VOXEL, WINDOW = 0.0625, 0.25
moderate_clouds = clouds().filter(lambda points: bool((points[0].abs() < 1e6).all()))


def build(points, pattern=None, blocks=(2,)):
    return GeometryBuilder(VOXEL, 4, blocks, pattern or StratifiedWindows(4, 8))(*points)


def pair_counts(windows, order):
    """[query, key] in input rows."""
    query, key = (order[rows] for rows in windows.pattern.pairs())
    return torch.zeros(len(order), len(order)).index_put_((query, key), torch.ones(len(query)), accumulate=True)


def from_scene_minimum(xyz, offsets):
    scenes = xyz.double().split(offsets.diff().tolist())
    return torch.cat([part - part.amin(dim=0) if len(part) else part for part in scenes])


def share_cell(xyz, offsets, size, shifted):
    cells = ((from_scene_minimum(xyz, offsets) + shifted * size / 2) / size).floor()
    scene = torch.repeat_interleave(offsets.diff())
    return (cells[:, None] == cells).all(dim=2) & (scene[:, None] == scene)


@settings(max_examples=15)
@given(moderate_clouds, st.sampled_from([1, 4, 8]))
def test_stratified_windows_follow_the_definition(points, scale):
    hierarchy = build(points, StratifiedWindows(4, scale))
    counts = [min(size // scale + 1, size) for size in points[1].diff().tolist()]
    sparse = torch.zeros(len(points[0]), dtype=torch.bool).index_fill(0, farthest_by_definition(*points, counts), True)
    for shifted, windows in enumerate(hierarchy.levels[0].windows):
        expected = share_cell(*points, WINDOW, shifted) | (share_cell(*points, 2 * WINDOW, shifted) & sparse)
        assert torch.equal(pair_counts(windows, hierarchy.order), expected.float())


@settings(max_examples=15)
@given(moderate_clouds)
def test_swin_windows_follow_the_definition(points):
    hierarchy = build(points, SwinWindows(4, 0.5))
    for shifted, windows in enumerate(hierarchy.levels[0].windows):
        assert torch.equal(pair_counts(windows, hierarchy.order), share_cell(*points, WINDOW, shifted).float())
        steps = ((from_scene_minimum(*points) + shifted * WINDOW / 2) % WINDOW / (VOXEL / 2)).floor()
        assert torch.equal(windows.positions[hierarchy.inverse].double(), steps)


def listed_points(xyz, rows):
    return torch.cat([xyz, torch.full((1, 3), torch.inf)])[rows.long()]


def by_position(xyz, offsets, values):
    """`values` of each row in an order that does not depend on the rows' order."""
    keys = torch.cat([values.flatten(1), xyz, torch.repeat_interleave(offsets.diff())[:, None]], dim=1)
    return keys[np.lexsort(keys.numpy().T)]


@settings(max_examples=15)
@given(clouds())
def test_levels_and_neighbours_follow_the_definition_with_ties_in_input_order(points):
    hierarchy, expected = build(points, blocks=(0, 1, 2)), [points]
    for _ in range(2):
        counts = [min(size // 4 + 1, size) for size in expected[-1][1].diff().tolist()]
        picks = farthest_by_definition(*expected[-1], counts)
        expected.append((expected[-1][0][picks], torch.tensor([0, *counts]).cumsum(0)))

    def check(queries, keys, rows, k, radius=np.inf):
        level, wanted = hierarchy.levels[queries], nearest_by_definition(*expected[queries], *expected[keys], k, radius)
        assert torch.equal(level.offsets, expected[queries][1])
        found = by_position(level.xyz, level.offsets, listed_points(hierarchy.levels[keys].xyz, rows))
        assert torch.equal(found, by_position(*expected[queries], listed_points(expected[keys][0], wanted[0])))

    assert torch.equal(hierarchy.levels[0].xyz, points[0][hierarchy.order])
    assert [len(level.windows) for level in hierarchy.levels] == [0, 1, 2]
    check(0, 0, hierarchy.stem_neighbours, 34, radius=2.5 * VOXEL)
    for fine, coarse in pairwise(range(3)):
        check(coarse, fine, hierarchy.levels[coarse].down, 16)
        check(fine, coarse, hierarchy.levels[fine].up, 3)
        weights = hierarchy.levels[fine].up_weights
        torch.testing.assert_close(weights.sum(dim=1), torch.ones(len(weights)))


def test_rows_are_sorted_by_window():
    pattern = build(cloud("cube", [300, 200])).levels[0].windows[0].pattern
    assert torch.equal(pattern.query_index, torch.arange(500))


@pytest.mark.parametrize("far", [-3e38, -1e20, -1e9, 1e9, 3e38])
@pytest.mark.parametrize("pattern", [StratifiedWindows(4, 8), SwinWindows(4, 0.5)], ids=["stratified", "swin"])
def test_a_far_outlier_does_not_merge_the_windows_of_other_points(far, pattern):
    xyz, offsets = cloud("cube", [1000])
    usual = build((xyz, offsets), pattern).levels[0].windows[0].pattern.num_pairs
    xyz[7] = far
    assert build((xyz, offsets), pattern).levels[0].windows[0].pattern.num_pairs < 1.5 * usual


def test_builder_and_hierarchy_survive_pickling_and_moving():
    builder, points = GeometryBuilder(VOXEL, 4, (1, 1), StratifiedWindows(4, 8)), cloud("cube", [40])
    hierarchy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(builder))(*points)))
    assert torch.equal(hierarchy.levels[1].down, builder(*points).levels[1].down)
    moved = hierarchy.to("meta", non_blocking=True)
    assert moved.order.is_meta and moved.levels[0].up.is_meta and moved.levels[1].windows[0].pattern.key_index.is_meta
    assert hierarchy.order.is_cpu


def as_arrays(hierarchy):
    return asdict(hierarchy, dict_factory=lambda items: {k: v.numpy() if torch.is_tensor(v) else v for k, v in items})


def test_a_hierarchy_is_pickled_as_one_tensor_and_comes_back_whole():
    hierarchy = build(cloud("cube", [41, 0, 1]), blocks=(2, 1))
    assert [type(part) for part in hierarchy.__getstate__()] == [bytes, list, torch.Tensor]
    np.testing.assert_equal(as_arrays(pickle.loads(pickle.dumps(hierarchy))), as_arrays(hierarchy))


def test_a_pattern_builder_that_returns_something_else_is_named():
    with pytest.raises(InputError, match="must return a list of one or more Windows"):
        build(cloud("cube", [10]), lambda points: [points.xyz])
