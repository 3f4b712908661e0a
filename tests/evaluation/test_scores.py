import json

import numpy as np
import pytest

from stratformer.data.classes import ClassMap
from stratformer.errors import InputError
from stratformer.evaluation.scores import Evaluation, write_metrics
from stratformer.evaluation.tables import score_table
from stratformer.inference.tiles.voting import Segmentation, instance_masks

CLASSES = ClassMap.from_dict({"classes": ["floor", {"name": "chair", "thing": True}, "absent"]})


def result(labels, instances=None):
    labels = np.array(labels)
    if instances is None:
        return Segmentation(labels, np.ones(len(labels)))
    count = max(instances) + 1
    masks = instance_masks(np.array(instances), count)
    return Segmentation(labels, np.ones(len(labels)), np.array(instances), masks, np.ones(count, int), np.ones(count))


def test_counts_are_pooled_before_dividing(tmp_path):
    evaluation = Evaluation(CLASSES)
    evaluation.add_scene("a", result([0, 0, 0, 1, 1]), np.array([0, 0, 0, 0, -1]))
    evaluation.add_scene("sub/b", result([1, -1]), np.array([1, 1]))
    evaluation.add_scene("unlabelled", result([1]), None)
    write_metrics(tmp_path / "metrics.json", evaluation.to_dict("val", tmp_path / "a.ckpt"))
    written = json.loads((tmp_path / "metrics.json").read_text())
    assert (written["format_version"], written["split"], written["protocol"]) == (1, "val", "single")
    assert written["checkpoint"] == str(tmp_path / "a.ckpt")
    assert written["iou"] == {"floor": 3 / 4, "chair": 1 / 3, "absent": None}
    assert [written[key] for key in ("miou", "macc", "oa")] == pytest.approx([(3 / 4 + 1 / 3) / 2, 5 / 8, 4 / 6])
    assert [scene["oa"] for scene in written["scenes"].values()] == [3 / 4, 1 / 2, None]
    assert "ap" not in written
    assert "1 points have a true class but no prediction" in score_table(evaluation.to_dict("val", None))


def test_instance_scores():
    evaluation = Evaluation(CLASSES, with_instances=True, min_instance_points=1)
    truth = np.array([0, 0, 1, 1, 1, 1]), np.array([-1, -1, 4, 4, 9, 9])
    evaluation.add_scene("a", result([0, 0, 1, 1, 1, 1], [-1, -1, 0, 0, -1, -1]), *truth)
    scores = evaluation.to_dict("val", None)
    assert [scores[key] for key in ("miou", "ap", "ap25", "object_f1")] == pytest.approx([1, 0.5, 0.5, 2 / 3])
    assert (scores["pq"], scores["scenes"]["a"]["pq"]) == pytest.approx([(1 + 2 / 3) / 2, (1 + 2 / 3) / 2])


def test_without_any_truth_all_scores_are_null():
    evaluation = Evaluation(CLASSES, with_instances=True)
    evaluation.add_scene("a", result([1], [0]), None)
    scores = evaluation.scores()
    assert {*scores.pop("iou").values(), *scores.values()} == {None}


def test_pooling_refuses_a_repeated_scene_and_mixed_protocols():
    part = Evaluation(CLASSES)
    part.add_scene("a", result([0]), np.array([0]))
    with pytest.raises(InputError, match="counted twice"):
        Evaluation.pool([part, part])
    with pytest.raises(InputError, match="protocol"):
        Evaluation.pool([part, Evaluation(CLASSES, protocol="tta")])


def test_a_class_that_is_absent_does_not_spoil_a_perfect_score():
    evaluation, labels, instances = Evaluation(CLASSES, True, min_instance_points=1), [0, 1, 1], [-1, 0, 0]
    evaluation.add_scene("a", result(labels, instances), np.array(labels), np.array(instances))
    assert {evaluation.scores()[name] for name in evaluation.names} == {1}


@pytest.mark.parametrize("seed", range(5))
def test_object_errors_are_counted_by_kind(seed):
    rng = np.random.default_rng(seed)
    right, missed, spurious, pairs, split = rng.integers(1, 5, 5).tolist()
    # Each case is twelve points: their true and their predicted objects.
    cases = [([0] * 12, [0] * 10 + [-1] * 2)] * right + [([0] * 12, [-1] * 12)] * missed
    cases += [([-1] * 12, [0] * 12)] * spurious + [([0] * 9 + [1] * 3, [0] * 12)] * pairs
    cases += [([0] * 12, [0] * 8 + [1] * 4)] * split
    ids = np.array(cases).swapaxes(0, 1)
    true, found = np.where(ids < 0, -1, ids + 2 * np.arange(len(cases))[:, None]).reshape(2, -1)
    found[found >= 0] = np.unique(found[found >= 0], return_inverse=True)[1]
    order = rng.permutation(len(true))
    evaluation = Evaluation(CLASSES, with_instances=True, min_instance_points=1)
    evaluation.add_scene("a", result(1 * (found >= 0)[order], found[order]), 1 * (true >= 0)[order], true[order])
    details = evaluation.to_dict("val", None)["details"]
    expected = {"missed": missed, "spurious": spurious, "merged": 2 * pairs, "merged_into": pairs, "split": split}
    for kind, count in expected.items():
        assert details[kind] == {"floor": 0, "chair": count, "absent": 0} and details["scenes"]["a"][kind] == count
    assert f"{2 * pairs} merged into {pairs}" in score_table(evaluation.to_dict("val", None))


def test_a_partial_label_only_rules_classes_out():
    described = {"classes": ["ground", "tree", "roof"], "recode": [{"codes": {9: ["tree", "roof"]}}]}
    classes = ClassMap.from_dict(described)
    evaluation = Evaluation(classes)
    evaluation.add_scene("a", result([0, 0, 0, 0, 1, 2]), classes.encode(np.array([0, 0, 0, 9, 9, 9]), "a"))
    scores = evaluation.scores()
    assert scores["iou"] == {"ground": 3 / 4, "tree": None, "roof": None} and scores["oa"] == 5 / 6


class Mistakes:
    names, higher_is_better = ("mistakes",), False

    def __init__(self, classes, names=None):
        self.names = names or self.names

    def count(self, scene):
        return {"wrong": [int((scene.labels != scene.pred_labels).sum())]}

    def scores(self, totals):
        return {"mistakes": max(totals["wrong"]), "lists": totals["wrong"]}


def test_a_metric_of_ones_own_is_pooled_like_the_others():
    parts = [Evaluation(CLASSES, own_metrics={"mine": {"_target_": f"{__name__}.Mistakes"}}) for _ in range(2)]
    parts[0].add_scene("b", result([0, 1, 1]), np.array([0, 0, 0]))
    parts[1].add_scene("a", result([0, 1]), np.array([0, 0]))
    pooled = Evaluation.pool(parts)
    metrics = pooled.to_dict("val", None)
    assert (metrics["mistakes"], metrics["scenes"]["a"]["mistakes"], metrics["details"]["lists"]) == (2, 1, [1, 2])
    assert "mistakes 2" in score_table(pooled.to_dict("val", None))
    assert not pooled.higher_is_better("mistakes") and pooled.higher_is_better("oa")


@pytest.mark.parametrize(("names", "message"), [(["miou"], "is taken"), (["other"], "one number"), ("abc", "a tuple")])
def test_a_metric_that_cannot_work_is_refused(names, message):
    with pytest.raises(InputError, match=message):
        evaluation = Evaluation(CLASSES, own_metrics={"mine": {"_target_": f"{__name__}.Mistakes", "names": names}})
        evaluation.add_scene("a", result([0]), np.array([0]))
        evaluation.scores()
