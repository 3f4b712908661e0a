"""The engine with models whose right answer is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import Tiling
from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing
from stratformer.errors import InputError
from stratformer.inference.engine import Engine
from stratformer.inference.network import choose_device
from stratformer.inference.tiles.blocks import SpooledScene
from stratformer.io import PointCloud


class Pointwise(torch.nn.Module):
    """Says class 1 with the logit that is its first feature, so tiling must change nothing."""

    geometry_builder = None

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.0, 1.0]))
        self.seen = []

    def forward(self, batch):
        assert not self.training and not torch.is_grad_enabled()
        self.seen.append(batch)
        return batch.features[:, :1] * self.weight


def checkpoint(feature="field:value", max_points=300):
    classes = ClassMap.from_dict({"classes": ["low", "high"]})
    return Checkpoint(Pointwise(), Preprocessing(1.0, (feature,)), classes, Tiling(max_points))


def cloud(count=3000, side=50):
    rng = np.random.default_rng(0)
    xyz = rng.random((count, 3)) * (side, side, 3)
    xyz[:, 2] += 0.2 * xyz[:, 0]
    return PointCloud(xyz, {"value": rng.normal(size=count).astype(np.float32)})


def run(ck, *clouds, **options):
    scenes = [SpooledScene("scene", ck.preprocessing, ck.tiling) for _ in clouds]
    for scene, points in zip(scenes, clouds, strict=True):
        scene.add(ck.preprocessing.select(points, "scene"), len(points))
    return [votes.whole() for votes in Engine(ck, **options).run(scenes)]


def assert_same(first, second):
    np.testing.assert_array_equal(first.labels, second.labels)
    np.testing.assert_allclose(first.scores, second.scores, atol=1e-6)


@pytest.mark.parametrize("feature", ["field:value", "height:2", "relief:3"])
def test_tiles_blocks_and_pages_change_nothing(feature, request):
    (untiled,) = run(checkpoint(feature, 10**6), cloud())
    assert_same(*run(checkpoint(feature), cloud()), untiled)
    request.getfixturevalue("tiny_blocks")
    assert_same(*run(checkpoint(feature), cloud()), untiled)
    assert untiled.scores.std() > 0.01


def test_a_block_holds_only_a_part_of_the_scene(tiny_blocks):
    ck, points = checkpoint(), cloud(8000, side=150)
    scene = SpooledScene("scene", ck.preprocessing, ck.tiling)
    scene.add(ck.preprocessing.select(points, "scene"), len(points))
    blocks = [block for block, _ in scene.blocks()]
    assert max(map(len, blocks)) <= 400
    assert len(np.unique(np.concatenate([block.rows for block in blocks]))) == len(points)


def test_the_network_never_gets_more_than_the_budget():
    ck = checkpoint()
    run(ck, cloud())
    sizes = torch.cat([batch.offsets.diff() for batch in ck.model.seen])
    assert sizes.max() <= 300 and len(ck.model.seen) < len(sizes)


def test_voting_lets_every_point_speak_for_itself():
    points = cloud(1500, side=12)
    value = points.fields["value"]
    (single,), (voted,) = run(checkpoint(), points), run(checkpoint(), points, protocol="voting")
    assert (single.labels != (value > 0)).any()
    np.testing.assert_array_equal(voted.labels, value > 0)
    np.testing.assert_allclose(voted.scores, 1 / (1 + np.exp(-np.abs(value))), atol=1e-5)


def test_tta_averages_four_turned_copies():
    ck = checkpoint()
    (result,) = run(ck, PointCloud([[0, 0, 0], [7, 2, 0]], {"value": [1.0, -2.0]}), protocol="tta")
    (batch,) = ck.model.seen
    assert (batch.xyz[1::2] - batch.xyz[::2])[:, :2].tolist() == [[7, 2], [-2, 7], [-7, -2], [2, -7]]
    np.testing.assert_allclose(result.scores, torch.tensor([1.0, 2.0]).sigmoid(), atol=1e-6)


@pytest.mark.parametrize("workers", [0, 3])
def test_scenes_come_back_in_order_even_if_empty(workers):
    empty, blank = cloud(0), cloud(5)
    blank.xyz[:] = np.nan
    threads = torch.get_num_threads()
    results = run(checkpoint(), empty, cloud(), blank, cloud(1), empty, workers=workers)
    assert [len(result.labels) for result in results] == [0, 3000, 5, 1, 0]
    assert results[2].labels.tolist() == [-1] * 5 and not results[2].scores.any()
    assert_same(results[1], *run(checkpoint(), cloud()))
    assert torch.get_num_threads() == threads


def test_training_flags_are_restored():
    ck = checkpoint()
    ck.model.frozen = torch.nn.Identity().eval()
    run(ck, cloud(10))
    assert ck.model.training and not ck.model.frozen.training


def test_a_diverged_model_is_an_error_not_a_label():
    ck = checkpoint()
    ck.model.weight.data[0] = torch.nan
    with pytest.raises(InputError, match="not finite"):
        run(ck, cloud(10))


def test_running_out_of_memory_names_the_setting():
    class Hungry(Pointwise):
        def forward(self, batch):
            raise torch.OutOfMemoryError

    with pytest.raises(InputError, match=r"tiling\.max_points"):
        run(replace(checkpoint(), model=Hungry()), cloud(10))


def test_a_sentinel_coordinate_is_refused():
    points = cloud(10)
    points.xyz[3] = -3.4e38
    with pytest.raises(InputError, match="stray points"):
        run(checkpoint(), points)


@pytest.mark.parametrize("name", ["cuda:99", "abacus"])
def test_a_missing_device_is_named(name):
    with pytest.raises(InputError, match=name):
        choose_device(name)


@pytest.mark.parametrize("name", ["auto", "cuda", "gpu"])
def test_each_rank_takes_its_own_gpu(monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert (choose_device(name), choose_device("cpu")) == (torch.device("cuda", 2), torch.device("cpu"))
