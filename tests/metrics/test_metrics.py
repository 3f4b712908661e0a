import pickle

import numpy as np
import pytest
import torch

from stratformer.errors import InputError
from stratformer.metrics import InstanceAP, InstancePrecisionRecall, ObjectF1, PanopticQuality, SemanticConfusion

METRICS = {
    "semantic": (lambda: SemanticConfusion(3), ("pred_semantic", "gt_semantic")),
    "ap": (lambda: InstanceAP(3, 5), ("pred_masks", "pred_classes", "pred_scores", "gt_semantic", "gt_instance")),
    "pq": (lambda: PanopticQuality(3, [1, 2]), ("pred_semantic", "pred_instance", "gt_semantic", "gt_instance")),
    "f1": (ObjectF1, ("pred_instance", "gt_semantic", "gt_instance")),
    "mprec": (
        lambda: InstancePrecisionRecall(3),
        ("pred_masks", "pred_classes", "pred_scores", "gt_semantic", "gt_instance"),
    ),
}


def noisy_scene(seed, size=300):
    rng = np.random.default_rng(seed)
    truth = rng.integers(-1, 5, size)
    predicted = np.where(rng.random(size) < rng.uniform(0.1, 0.5), rng.integers(-1, 5, size), truth)
    classes = np.array([1, 2, 1, 2, 1, 0])
    return {
        "gt_instance": truth,
        "gt_semantic": classes[truth],
        "pred_instance": predicted,
        "pred_semantic": classes[predicted],
        "pred_masks": predicted == np.arange(5)[:, None],
        "pred_classes": classes[:5],
        "pred_scores": rng.random(5),
    }


def filled(kind, scenes):
    make, names = METRICS[kind]
    metric = make()
    for scene in scenes:
        metric.update(*(scene[name] for name in names))
    return metric


def runs(*lengths_and_values):
    lengths, values = zip(*lengths_and_values, strict=True)
    return np.repeat(values, lengths)


@pytest.mark.parametrize("kind", METRICS)
def test_scenes_scored_apart_merge_to_the_pooled_score(kind):
    scenes = [noisy_scene(seed) for seed in range(4)]
    merged = filled(kind, scenes[:1])
    for part in (scenes[1:3], [], scenes[3:]):
        merged.merge_state(pickle.loads(pickle.dumps(filled(kind, part))))
    torch.testing.assert_close(merged.compute(), filled(kind, scenes).compute(), equal_nan=True)


@pytest.mark.parametrize("kind", METRICS)
def test_tensors_score_like_arrays_and_reset_forgets(kind):
    scene = noisy_scene(0)
    metric = filled(kind, [noisy_scene(1)])
    metric.reset()
    metric.update(*(torch.from_numpy(scene[name]) for name in METRICS[kind][1]))
    torch.testing.assert_close(metric.compute(), filled(kind, [scene]).compute(), equal_nan=True)


@pytest.mark.parametrize("kind", METRICS)
def test_an_empty_scene_changes_nothing(kind):
    scene = noisy_scene(0)
    with_empty = filled(kind, [scene, noisy_scene(1, size=0)])
    torch.testing.assert_close(with_empty.compute(), filled(kind, [scene]).compute(), equal_nan=True)


@pytest.mark.parametrize("kind", METRICS)
def test_inputs_of_different_lengths_are_an_error(kind):
    scene = noisy_scene(0)
    with pytest.raises(InputError, match="one entry per point"):
        filled(kind, [scene | {"gt_semantic": scene["gt_semantic"][:-1]}])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pred_scores": np.full(5, np.nan)}, "NaN"),
        ({"pred_scores": np.ones(4)}, "pred_scores has shape"),
        ({"pred_masks": np.ones((300, 5), dtype=bool)}, "pred_masks has shape"),
        ({"gt_semantic": np.full(300, 3)}, "holds class 3"),
        ({"gt_instance": np.full(300, 0.5)}, "integers"),
    ],
)
def test_bad_input_is_an_error_rather_than_a_score(change, message):
    with pytest.raises(InputError, match=message):
        filled("ap", [noisy_scene(0) | change])


def test_a_size_filter_that_removes_all_truth_warns():
    scene = noisy_scene(0)
    ap, pq = InstanceAP(3, min_points=1000), PanopticQuality(3, min_points=1000)
    ap.update(*(scene[name] for name in METRICS["ap"][1]))
    pq.update(*(scene[name] for name in METRICS["pq"][1]))
    with pytest.warns(UserWarning, match="min_points=1000"):
        assert ap.compute()["ap"].isnan()
    with pytest.warns(UserWarning, match="min_points=1000"):
        pq.compute()


@pytest.mark.parametrize(("absent_as_zero", "classes"), [(False, 2), (True, 3)])
def test_semantic_scores_skip_void_truth_and_count_void_predictions_as_misses(absent_as_zero, classes):
    metric = SemanticConfusion(3, absent_as_zero)
    metric.update(np.array([0, 0, 1, -1, 1, 7, 2]), np.array([0, 0, 0, 0, 1, 1, -1]))
    scores = metric.compute()
    assert scores["iou"][:2].tolist() == [2 / 4, 1 / 3]
    assert scores["miou"] == pytest.approx((2 / 4 + 1 / 3) / classes)
    assert scores["macc"] == pytest.approx((2 / 4 + 1 / 2) / classes)
    assert scores["oa"] == 3 / 6


def test_panoptic_quality_can_skip_absent_classes():
    labels = runs((5, 0), (5, 1))
    skipping, counting = PanopticQuality(4, [1], absent_as_zero=False), PanopticQuality(4, [1])
    for metric in (skipping, counting):
        metric.update(labels, labels - 1, labels, labels - 1)
    assert (skipping.compute()["pq"], counting.compute()["pq"]) == (1, 0.5)


def test_object_f1_needs_more_than_half_and_ignores_void_points():
    metric = ObjectF1()
    semantic = runs((20, 1), (10, -1), (10, 0))
    truth = runs((10, 0), (10, 1), (20, -1))
    # Object 0 is cut into exact halves, object 1 spills only onto void points, and 9 lies wholly on them.
    metric.update(runs((5, 0), (5, 1), (15, 2), (5, 9), (10, -1)), semantic, truth)
    assert {name: float(value) for name, value in metric.compute().items()} == {
        "object_f1": 2 / 5,
        "precision": 1 / 3,
        "recall": 1 / 2,
    }


@pytest.mark.parametrize(("quirk", "precision"), [(False, [1, 1]), (True, [2 / 3, 1])])
def test_mean_precision_counts_both_halves_and_gives_points_to_the_best_mask(quirk, precision):
    semantic, instance = runs((10, 0), (1, 0), (9, 1), (4, 1)), runs((10, 0), (10, 1), (4, 2))
    bounds = [(0, 10), (0, 5), (10, 20), (12, 18)]  # the first keeps 5..10, the last nothing
    masks = np.array([[low <= row < high for row in range(24)] for low, high in bounds])
    metric = InstancePrecisionRecall(2, uncovered_as_instance=quirk)
    metric.update(masks, np.array([0, 0, 1, 0]), np.array([0.5, 0.9, 0.8, 0.1]), semantic, instance)
    assert metric.compute()["precision"].tolist() == precision
    assert metric.compute()["recall"].tolist() == [2, 1 / 2]


def score_on_rank(rank, store, results):
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    scenes = [noisy_scene(seed) for seed in range(3)] if rank else []
    torch.save({kind: filled(kind, scenes).compute() for kind in METRICS}, results / str(rank))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_ranks_pool_their_scenes_even_if_one_has_none(tmp_path):
    torch.multiprocessing.spawn(score_on_rank, ((tmp_path / "store").as_uri(), tmp_path), nprocs=2)
    expected = {kind: filled(kind, [noisy_scene(seed) for seed in range(3)]).compute() for kind in METRICS}
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / rank), expected, equal_nan=True)
