import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from stratformer.checkpoint.settings import InstanceSettings
from stratformer.errors import InputError
from stratformer.inference.instances.confidence import object_scores
from stratformer.inference.instances.extraction import extract_instances
from stratformer.inference.instances.parts import connected_parts, rows_of_each, source_rows_without_specks
from stratformer.models import PanopticOutput, QueryPrediction
from stratformer.ops import native
from tests.ops.geometry_cases import use_kernels

SIZE = 100


def span(*bounds):
    rows = np.arange(SIZE)
    return np.any([(low <= rows) & (rows < high) for low, high in zip(bounds[::2], bounds[1::2], strict=True)], axis=0)


def decode(masks, classes, things, ious=None, used=None, logit=8.0, **options):
    """Points on a line with classes 0 (stuff), 1 and 2. `classes` are probabilities of 1, 2 and "no object"."""
    xyz = torch.arange(SIZE).float()[:, None] * torch.tensor([1.0, 0, 0])
    prediction = QueryPrediction(
        torch.tensor([classes]).log(),
        torch.where(torch.from_numpy(np.array(masks)).T, logit, -8.0),
        None if ious is None else torch.tensor([ious]).logit(),
    )
    used = torch.tensor([used or [True] * len(masks)])
    semantic = 8 * torch.eye(3)[torch.from_numpy(things).long()]
    output = PanopticOutput(semantic, [prediction], used, None, None, None, xyz, torch.tensor([0, SIZE]), (1, 2), 1.0)
    (result,) = extract_instances(output, InstanceSettings(**options))
    return result


def test_without_an_iou_head_scores_are_mask3d_s_and_a_mask_may_appear_with_several_classes():
    masks, classes = [span(0, 20), span(50, 80)], [[0.5, 0.4, 0.1], [0.1, 0.7, 0.2]]
    result = decode(masks, classes, span(0, 20, 50, 80), logit=1.0, max_masks=3, duplicate_iou=None)
    assert result.classes.tolist() == [2, 1, 2]
    np.testing.assert_allclose(result.scores, np.array([0.7, 0.5, 0.4]) / (1 + np.exp(-1)), rtol=1e-5)
    assert np.array_equal(result.masks, [masks[1], masks[0], masks[0]])
    assert len(decode(masks, classes, span(0, 20), max_masks=None).scores) == 2
    assert len(decode(masks, classes, span(0, 20), max_masks=50).scores) == 4


def test_duplicates_give_way_to_the_mask_with_the_best_expected_iou():
    masks = [span(0, 26), span(0, 30), span(30, 60), span(0, 60), span(2, 14)]
    result = decode(masks, [[0.98, 0.01, 0.01]] * 5, span(0, 60), ious=[0.8, 0.9, 0.7, 0.5, 0.4], max_masks=None)
    assert np.array_equal(result.masks, masks[1:])
    assert np.array_equal(result.instance, np.repeat([0, 1, -1], [30, 30, 40]))
    np.testing.assert_allclose(result.instance_scores, np.array([0.9, 0.7]) * 0.98 / (1 + np.exp(-8)), rtol=1e-5)


def test_the_labelling_is_disjoint_and_takes_its_classes_from_the_objects():
    result = decode([span(0, 40), span(30, 60)], [[0.1, 0.6, 0.3], [0.9, 0.05, 0.05]], span(0, 60))
    assert np.array_equal(result.instance, np.repeat([1, 0, -1], [30, 30, 40]))
    assert np.array_equal(result.semantic, np.repeat([2, 1, 0], [30, 30, 40]))
    assert result.instance_classes.tolist() == [1, 2]


def test_unused_empty_and_doubtful_queries_give_no_object():
    masks, classes = [span(0, 30), span(0, 0), span(50, 80)], [[0.9, 0.05, 0.05]] * 2 + [[0.1, 0.1, 0.8]]
    result = decode(masks, classes, span(0, 30, 50, 80), used=[False, True, True])
    assert (result.instance == -1).all() and len(result.instance_scores) == 0
    assert np.array_equal(result.masks, [masks[2]] * 2)
    assert decode(masks, classes, span(0, 30), used=[False] * 3).masks.shape == (0, SIZE)


def test_specks_take_the_label_of_their_surroundings():
    arguments = (
        [span(0, 20, 22, 40, 70, 72), span(90, 93)],
        [[0.9, 0.05, 0.05]] * 2,
        span(0, 20, 22, 40, 55, 56, 70, 72),
    )
    result = decode(*arguments, logit=12.0)
    assert np.array_equal(result.instance, np.repeat([0, -1], [40, 60]))
    assert np.array_equal(result.semantic, np.repeat([1, 0], [40, 60]))
    assert len(result.instance_scores) == 1
    assert len(decode(*arguments, logit=12.0, min_object_voxels=1).instance_scores) == 2


def test_splitting_makes_an_object_of_each_connected_part():
    arguments = [span(0, 30, 35, 50)], [[0.9, 0.05, 0.05]], span(0, 30, 35, 50)
    assert len(decode(*arguments, split_distance=6.0).instance_scores) == 1
    parts = decode(*arguments, split_distance=5.9, max_masks=None)
    assert np.array_equal(parts.masks, [span(0, 30), span(35, 50)])
    assert len(parts.instance_scores) == 2


@settings(max_examples=40)
@given(st.integers(0, 99), st.integers(1, 150), st.sampled_from([0.02, 0.1, 0.2, 0.35, 5.0]))
def test_connected_parts_equal_those_of_the_full_distance_matrix(seed, size, distance):
    xyz = np.random.default_rng(seed).random((size, 3))
    _, labels = connected_components(cdist(xyz, xyz) <= distance)
    expected = {tuple(np.flatnonzero(labels == label)) for label in set(labels)}
    assert {tuple(rows) for rows in rows_of_each(connected_parts(xyz, distance))} == expected


@pytest.mark.parametrize("name", native.ISAS)
def test_the_compiled_search_for_specks_equals_the_plain_one(name, monkeypatch):
    rng = np.random.default_rng(0)
    xyz = rng.integers(0, 30, (2000, 3)).astype(np.float32)
    labels = (xyz[:, 0] > 15) + 2 * (rng.random(2000) < 0.3)
    use_kernels(name, monkeypatch)
    compiled = source_rows_without_specks(xyz.copy(), labels, 10)
    use_kernels("plain", monkeypatch)
    np.testing.assert_array_equal(compiled, source_rows_without_specks(xyz, labels, 10))
    assert 50 < np.count_nonzero(compiled != np.arange(2000)) < 1000


def test_a_diverged_model_and_bad_settings_are_errors():
    with pytest.raises(InputError, match="NaN"):
        decode([span(0, 30)], [[0.9, 0.05, 0.05]], span(0, 30), logit=np.nan)
    for name, value in {"max_masks": 0, "min_score": 2, "split_distance": 0, "min_object_voxels": 0.5}.items():
        with pytest.raises(InputError, match=name):
            InstanceSettings(**{name: value})


def test_an_object_s_score_falls_with_each_sign_of_an_error():
    def score(masks, centres):
        xyz = np.arange(SIZE)[:, None] * np.array([1.0, 0, 0])
        votes = np.resize(np.repeat(centres, 60 // len(centres)), SIZE)[:, None] * np.array([1.0, 0, 0])
        return object_scores(np.array([0.98]), np.where(span(0, 60), 0, -1), np.array(masks, float), xyz, votes, 10)[0]

    whole = span(0, 60)
    assert score([whole, whole], [29.5]) == pytest.approx(0.98)
    merged, fragment = score([whole], [14.5, 44.5]), score([whole], [50])
    assert 0.3 < max(merged, fragment, score([whole, span(0, 30), span(30, 60)], [29.5])) < 0.85
