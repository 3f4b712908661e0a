import json

import numpy as np
import pytest
import torch
import torch.distributed as dist

from stratformer.data.classes import ClassMap
from stratformer.data.setup import open_dataset
from stratformer.errors import InputError
from stratformer.evaluation.scenes import evaluate_scenes
from stratformer.evaluation.scores import Evaluation
from stratformer.inference.tiles.voting import Segmentation, instance_masks
from tests.inference.scans import ROOMS, rooms_checkpoint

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
    evaluation.write(tmp_path / "metrics.json", "val", tmp_path / "a.ckpt")
    written = json.loads((tmp_path / "metrics.json").read_text())
    assert (written["format_version"], written["split"], written["protocol"]) == (1, "val", "single")
    assert written["checkpoint"] == str(tmp_path / "a.ckpt")
    assert written["iou"] == {"floor": 3 / 4, "chair": 1 / 3, "absent": None}
    assert [written[key] for key in ("miou", "macc", "oa")] == pytest.approx([(3 / 4 + 1 / 3) / 2, 5 / 8, 4 / 6])
    assert [scene["oa"] for scene in written["scenes"].values()] == [3 / 4, 1 / 2, None]
    assert "ap" not in written
    assert "1 points have a true class but no prediction" in evaluation.table()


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


@pytest.mark.parametrize("max_points", [5000, 200])
def test_every_original_point_is_scored(max_points, tiny_blocks):
    checkpoint, scenes, seen = rooms_checkpoint(), open_dataset(ROOMS, None).scenes("val")[:2], {}
    checkpoint.tiling = type(checkpoint.tiling)(max_points)
    evaluation = evaluate_scenes(checkpoint, scenes, on_scene=lambda name, *both: seen.update({name: both}))
    assert evaluation.confusion.sum() == sum(scene.num_points for scene in scenes)
    right = sum((found.labels[points.rows] == points.labels).sum() for points, found in seen.values())
    assert evaluation.confusion.trace() == right
    for points, found in seen.values():
        assert found.masks.shape == (len(found.mask_scores), len(points)) and found.masks.sum(axis=1).all()


def _one_of_two_ranks(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    checkpoint, scenes = rooms_checkpoint(), open_dataset(ROOMS, None).scenes("val")
    for count in (3, 1):
        together = evaluate_scenes(checkpoint, scenes[:count], rank=rank, world_size=2)
        assert together.to_dict("val", None) == evaluate_scenes(checkpoint, scenes[:count]).to_dict("val", None)
    with pytest.raises(InputError, match=r"bad\.ply"):
        bad = open_dataset({"kind": "folder"}, folder).scenes("val")
        evaluate_scenes(checkpoint, [scenes[0], *bad], rank=rank, world_size=2)
    dist.destroy_process_group()


@pytest.mark.slow
def test_ranks_count_each_scene_once_and_fail_together(tmp_path):
    (tmp_path / "val").mkdir()
    (tmp_path / "val" / "bad.ply").write_text("junk")
    torch.multiprocessing.spawn(_one_of_two_ranks, (tmp_path,), nprocs=2)
