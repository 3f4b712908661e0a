import copy

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from stratformer.data.augment.pipeline import Augmentations
from stratformer.data.points import Points
from stratformer.errors import InputError

NAMES = "mix thin crop stretch scale flip rotate terrain tilt elastic jitter colour_jitter colour_drop".split()  # noqa: SIM905


@pytest.fixture
def points():
    rng = np.random.default_rng(0)
    ids = np.arange(400) % 4
    colour = rng.random((400, 3), dtype=np.float32)
    return Points(rng.uniform(-5, 5, (400, 3)), {"colour": colour}, labels=ids, instances=ids - 1, superpoints=ids)


def augmented(points, seed=0, **settings):
    return Augmentations(settings)(points, np.zeros(3), np.random.default_rng(seed), lambda _: points)


def flat(points):
    return np.concatenate([points.xyz, points.attributes["colour"]], axis=None)


@pytest.mark.parametrize("name", NAMES)
def test_each_changes_a_copy_repeatably_and_keeps_rows_together(points, name):
    before = copy.deepcopy(points)
    result = augmented(points, 3, **{name: {"probability": 1}})
    assert not np.array_equal(flat(result), flat(before))
    np.testing.assert_array_equal(flat(points), flat(before))
    np.testing.assert_array_equal(points.instances, before.instances)
    np.testing.assert_array_equal(flat(result), flat(augmented(points, 3, **{name: {"probability": 1}})))
    np.testing.assert_array_equal(flat(augmented(points, **{name: {"probability": 0}})), flat(before))
    colour = result.attributes["colour"]
    assert len(result) == len(colour) == len(result.labels)
    assert colour.dtype == np.float32 and colour.min() >= 0 and colour.max() <= 1


def test_order_in_the_config_does_not_matter_and_null_switches_off(points):
    one, other = augmented(points, tilt={}, stretch={}, flip=None), augmented(points, stretch={}, tilt={})
    np.testing.assert_array_equal(one.xyz, other.xyz)


def test_turns_and_flips_keep_distances_and_only_tilt_changes_heights(points):
    np.testing.assert_allclose(augmented(points, rotate={}, flip={}).xyz[:, 2], points.xyz[:, 2])
    np.testing.assert_allclose(pdist(augmented(points, rotate={}, flip={}, tilt={}).xyz), pdist(points.xyz))


@pytest.mark.parametrize("seed", range(5))
def test_terrain_keeps_walls_upright_and_slopes_within_the_limit(points, seed):
    moved = augmented(points, seed, terrain={"degrees": 30, "fold_degrees": 10, "wavelength": [2, 5]}).xyz - points.xyz
    assert not moved[:, :2].any()
    assert (pdist(moved[:, 2:]) / pdist(points.xyz[:, :2])).max() <= np.tan(np.radians([30, 10])).sum()


def test_elastic_is_smooth_and_has_the_stated_magnitude(points):
    settings = {"size": [4, 8], "magnitude": 0.1}
    moves = np.array([augmented(points, seed, elastic=settings).xyz - points.xyz for seed in range(20)])
    assert moves.std() == pytest.approx(0.1, rel=0.15)
    assert (pdist(moves[0]) / pdist(points.xyz)).max() < 0.5


def test_flip_can_be_limited_to_one_axis(points):
    np.testing.assert_array_equal(augmented(points, flip={"x": 1, "y": 0}).xyz, points.xyz * [-1, 1, 1])


def test_jitter_is_clipped(points):
    moved = augmented(points, jitter={"sigma": 1.0, "clip": 0.25}).xyz - points.xyz
    assert np.abs(moved).max() == pytest.approx(0.25)


def test_thinning_keeps_its_share_and_never_nothing(points):
    assert 70 < len(augmented(points, thin={"keep": [0.25, 0.25]})) < 130
    assert len(augmented(points, thin={"keep": [1e-9, 1e-9]})) == 1


def test_mixed_scenes_share_no_objects_or_superpoints(points):
    mixed = augmented(points, mix={"probability": 1})
    own, other = mixed.take(slice(400)), mixed.take(slice(400, None))
    assert set(own.instances) & set(other.instances) == {-1}
    assert not set(own.superpoints) & set(other.superpoints)
    assert len(set(other.instances)) == 4
    np.testing.assert_allclose(other.xyz[:, 2], own.xyz[:, 2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spin": {}}, r"data\.augment\.spin.*rotate"),
        ({"rotate": {"angle": 3}}, r"data\.augment\.rotate\.angle.*probability, degrees"),
        ({"rotate": True}, "null for off"),
        ({"scale": {"factor": 2}}, r"data\.augment\.scale\.factor=2 cannot"),
        ({"thin": {"keep": [0.9, 0.1]}}, r"keep.*range \[low, high\]"),
        ({"flip": {"probability": 50}}, "equal to 1"),
        (["rotate"], "maps names"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(InputError, match=message):
        Augmentations(settings)
