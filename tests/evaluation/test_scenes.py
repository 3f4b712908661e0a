from dataclasses import replace

import numpy as np
import pytest

from stratformer.checkpoint.settings import Tiling
from stratformer.data.demo import DemoDataset
from stratformer.data.sources import open_dataset
from stratformer.evaluation.scenes import add_scenes, new_evaluation
from stratformer.training.config.command import compose
from stratformer.training.run.build import build_checkpoint
from tests.inference.conftest import tiny_blocks  # noqa: F401
from tests.inference.scans import ROOMS, rooms_checkpoint


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("max_points", [5000, 200])
def test_every_original_point_is_scored(max_points):
    checkpoint, scenes, seen = rooms_checkpoint(), open_dataset(ROOMS, None).scenes("val")[:2], {}
    checkpoint.tiling = Tiling(max_points)
    evaluation = new_evaluation(checkpoint)
    add_scenes(evaluation, checkpoint, scenes, on_scene=lambda name, *both: seen.update({name: both}))
    assert evaluation.confusion.sum() == sum(scene.num_points for scene in scenes)
    right = sum((found.labels[points.rows] == points.labels).sum() for points, found in seen.values())
    assert evaluation.confusion.trace() == right
    for points, found in seen.values():
        assert found.masks.shape == (len(found.mask_scores), len(points)) and found.masks.sum(axis=1).all()


def test_kept_answers_are_those_of_a_plain_run_on_a_voxel_grid(tmp_path):
    checkpoint = build_checkpoint(compose("train", ["experiment=demo", "model=semantic", "model/backbone=ptv3_small"]))
    checkpoint, scores = replace(checkpoint, tiling=Tiling(600)), []
    scenes = DemoDataset(held_out_rooms=1, density=100).scenes("val")
    for outputs in (None, tmp_path):
        evaluation = new_evaluation(checkpoint)
        add_scenes(evaluation, checkpoint, scenes, outputs=outputs, on_scene=lambda *got: scores.append(got[2].scores))
    np.testing.assert_array_equal(*scores)
