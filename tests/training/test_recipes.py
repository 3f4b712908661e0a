"""The shipped experiments on miniature data, and the published settings of the benchmark recipes."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from stratformer.cli.main import main
from stratformer.data.setup import DataSetup
from stratformer.io import write_cloud
from stratformer.structures.cloud import PointCloud
from stratformer.training.config.command import compose
from stratformer.training.config.overrides import options
from stratformer.training.run.build import build_checkpoint
from tests.data.benchmarks.miniatures import S3DIS_LAYOUTS, SCANNET_LAYOUTS, Scan
from tests.models.golden import Golden
from tests.training.runs import Watch, load, metrics, with_callback

LAYOUTS = {"s3dis": S3DIS_LAYOUTS, "scannet": SCANNET_LAYOUTS}
TWO_LEVELS = ["model.backbone.channels=[16,16]", "model.backbone.depths=[1,1]", "model.backbone.heads=[1,1]"]


def config_of(experiment, *overrides):
    return compose("train", [f"experiment={experiment}", *overrides])


def write_folder(root, data):
    """A folder data set with the fields and codes that an experiment's `data` section asks for."""
    setup = DataSetup(data)
    for name in ("train/a", "train/b", "val/c"):
        scan = Scan.of(name, 6)
        fields = {
            "rgb": scan.colour,
            "return_number": 1 + scan.objects % 2,
            "number_of_returns": np.full_like(scan.objects, 2),
            "intensity": scan.colour[:, 0],
            "instance": scan.objects,
            data["label_field"]: setup.classes.decode(scan.objects % len(setup.classes)),
        }
        write_cloud(root / f"{name}.npz", PointCloud(scan.xyz * 20 * data["voxel_size"], fields))
    return root


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    return {
        (kind, layout): write(tmp_path_factory.mktemp(f"{kind}-{layout}"))
        for kind, layouts in LAYOUTS.items()
        for layout, write in layouts.items()
    }


def train_two_steps(run_dir, experiment, *overrides):
    """With the experiment's own levels, windows and everything else, but narrow and shallow."""
    levels = len(config_of(experiment, *overrides)["model"]["backbone"]["depths"])
    narrow = [
        f"model.backbone.{key}={[size] * levels}" for key, size in (("channels", 24), ("depths", 1), ("heads", 1))
    ]
    quick = ["trainer.max_steps=2", "logger=none", "loader.workers=0", "threads=1", *with_callback("Watch")]
    assert main(["train", f"experiment={experiment}", f"run_dir={run_dir}", *narrow, *quick, *overrides]) == 0
    assert load(run_dir)["global_step"] == len(Watch.steps) == 2
    for step in Watch.steps:
        assert step["gradients"] and all(gradient.isfinite().all() for gradient in step["gradients"].values())
    assert 0 <= metrics(run_dir)["miou"] <= 1


@pytest.mark.parametrize("experiment", options("experiment"))
def test_every_experiment_trains_two_steps(experiment, roots, tmp_path):
    config = config_of(experiment)
    kind = config["data"]["dataset"]["kind"]
    if kind == "demo":
        overrides = ["data.dataset.train_rooms=2", "data.dataset.held_out_rooms=1", "data.dataset.density=50"]
    else:
        overrides = [f"data.root={roots.get((kind, 'raw')) or write_folder(tmp_path / 'data', config['data'])}"]
    if experiment.endswith("_decoder"):
        overrides += ["model.decoder.num_queries=8", "model.decoder.feedforward=32", "model.decoder.rounds=1"]
    train_two_steps(tmp_path / "run", experiment, *overrides)
    assert metrics(tmp_path / "run")["checkpoint"].endswith("last.ckpt" if kind == "s3dis" else "best.ckpt")
    if config["data"]["scenes_per_step"]:
        scenes = [sum(batch.num_scenes for batch in step["batches"]) for step in Watch.steps]
        assert scenes == [config["data"]["scenes_per_step"]] * 2


def test_scannet200_trains_on_superpoints(roots, tmp_path):
    segments = ["data.superpoint_field=superpoint", "model.decoder.superpoints=mean", "model.decoder.rounds=1"]
    train_two_steps(tmp_path, "scannet_decoder", "data=scannet200", f"data.root={roots['scannet', 'raw']}", *segments)
    assert len(metrics(tmp_path)["iou"]) == 200 and "office chair" in metrics(tmp_path)["iou"]


def test_any_pointcept_data_set_trains(roots, tmp_path):
    data = ["data=pointcept", f"data.root={roots['s3dis', 'pointcept']}", f"data.classes={list('abcdefghijklm')}"]
    data += ["model=semantic", "data.voxel_size=0.05", "data.dataset.splits={train: [Area_1, Area_2], val: Area_5}"]
    train_two_steps(tmp_path, "demo", *data)
    assert "Area_5/office_19" in metrics(tmp_path)["scenes"]


@pytest.mark.parametrize(
    ("experiment", "entries"),
    [("s3dis", 8_022_970), ("s3dis_swin", 7_367_194), ("scannet", 18_798_662), ("scannet_swin", 17_204_582)],
)
def test_parameter_counts_are_the_originals(experiment, entries):
    model = build_checkpoint(config_of(experiment)).model
    kernel_points = [points for name, points in model.named_buffers() if name.endswith("kernel_points")]
    unused_norm = 2 * 48 if experiment.startswith("scannet") else 0
    assert sum(tensor.numel() for tensor in [*model.parameters(), *kernel_points]) + unused_norm == entries


@pytest.mark.parametrize(
    ("experiment", "crop", "cap", "decay", "warmup", "passes"),
    [("s3dis", 80_000, 140_000, 0.01, 0, 30), ("scannet", 120_000, 250_000, 0.05, 3000, 6)],
)
def test_published_settings(experiment, crop, cap, decay, warmup, passes):
    config, swin = config_of(experiment), config_of(f"{experiment}_swin")
    data, optimizer, schedule = config["data"], config["optimizer"], config["schedule"]
    assert (data["crop_points"], data["batch_points"], data["passes"]) == (crop, cap, passes)
    assert (optimizer["lr"], optimizer["block_lr_scale"], optimizer["weight_decay"]) == (0.006, 0.1, decay)
    assert schedule == {"_target_": None, "name": "step", "warmup": warmup, "milestones": [0.6, 0.8], "gamma": 0.1}
    assert config["trainer"]["max_epochs"] == 100 and config["evaluation"]["protocol"] == "voting"
    config["model"]["backbone"]["sparse_key_scale"] = 0
    assert swin == config


@pytest.mark.parametrize("experiment", LAYOUTS)
@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("shrink", [1, 200])  # with the smaller crop and cap, the rooms fill them as real ones do
def test_a_step_has_eight_scenes_on_one_device_or_four(experiment, devices, shrink, roots):
    data = config_of(experiment, f"data.root={roots[experiment, 'pointcept']}")["data"]
    data |= {key: data[key] // shrink for key in ("crop_points", "batch_points")}
    scenes = DataSetup(data).prepare(seed=0)
    plan = scenes.plan(devices)
    ranks = [plan.batches(0, rank) for rank in range(devices)]
    for start in range(0, len(plan), plan.batches_per_step):
        assert sum(len(batch) for rank in ranks for batch in rank[start : start + plan.batches_per_step]) == 8
    assert sum(len(scenes[key].xyz) for key in ranks[0][0]) <= data["batch_points"]


@pytest.mark.parametrize(("kind", "darkest"), [("s3dis", 0), ("scannet", -1)])
def test_all_layouts_give_the_same_network_input(kind, darkest, roots):
    def inputs(layout):
        panoptic = [] if layout == "arrays" else ["data.instance_field=instance"]
        setup = DataSetup(config_of(kind, f"data.root={roots[kind, layout]}", *panoptic)["data"])
        for scene in setup.dataset.scenes("val"):
            points = setup.preprocessing.select(scene.load(), scene.name, setup.classes)
            yield setup.preprocessing.voxelise(points, points.bounds()[0])[0]

    for raw, *others in zip(*map(inputs, LAYOUTS[kind]), strict=True):
        assert (raw.features[:, :3].min(), raw.features[:, :3].max()) == (darkest, 1)
        np.testing.assert_array_equal(raw.features[:, 3:], raw.xyz)
        np.testing.assert_array_equal(raw.xyz.min(axis=0), 0)
        for other in others:
            np.testing.assert_array_equal(other.features[:, :3], raw.features[:, :3])
            np.testing.assert_allclose(other.features[:, 3:], raw.xyz, atol=1e-6)  # float32 files, shifted or not
            np.testing.assert_array_equal(other.labels, raw.labels)
            assert other.instances is None or np.array_equal(other.instances, raw.instances)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_dropped_colour_is_zero(kind, roots):
    data = config_of(kind, f"data.root={roots[kind, 'pointcept']}", "data.augment.colour_drop.probability=1")["data"]
    scenes = DataSetup(data).prepare(seed=0)
    sample = scenes[scenes.plan().batches(0)[0][0]]
    assert not sample.features[:, :3].any() and not sample.xyz.min(axis=0).any()


def test_six_folds_pool_their_counts(roots, tmp_path):
    for area in range(1, 7):
        torch.manual_seed(area)
        build_checkpoint(config_of("s3dis", f"data.dataset.test_area={area}", *TWO_LEVELS)).save(
            tmp_path / f"{area}.ckpt"
        )
    folds = [f"checkpoint={tmp_path / f'{area}.ckpt'}" for area in range(1, 7)]
    settings = [f"data.root={roots['s3dis', 'arrays']}", "split=test", "evaluation.protocol=single", "pool=true"]
    assert main(["evaluate", *folds, *settings, f"run_dir={tmp_path}"]) == 0
    confusion = sum(np.array(metrics(tmp_path / str(fold))["details"]["confusion"]) for fold in range(6))
    assert len(metrics(tmp_path)["scenes"]) == 10 and confusion.sum() == 10 * 6 * 120
    assert metrics(tmp_path)["oa"] == pytest.approx(confusion.trace() / confusion.sum())


def test_the_commands_of_the_benchmarks_page(roots, shared, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text(encoding="utf-8")
    commands = [shlex.split(line) for line in re.findall(r"^\$ stratformer (.*)", page, re.MULTILINE)]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(roots["s3dis", "pointcept"], "S3DIS")
    shutil.copytree(roots["scannet", "pth"], "ScanNet")
    torch.save({"state_dict": Golden.load(shared, "scannet").weights}, "scannet_model_best.pth")
    additions = re.findall(r"`(\S+=\S+)`", page.split("Common additions")[1].split("\n\n")[0])
    shortened = {
        "train": [*TWO_LEVELS, *additions, "trainer.max_steps=1", "logger=none", "loader.workers=0", "threads=1"],
        "evaluate": ["evaluation.protocol=single"],
    }
    for command in commands:
        assert main([*command, *shortened.get(command[0], [])]) == 0
    assert len(metrics("runs/folds")["scenes"]) == 5 and len(additions) == 5
    assert Path("runs/submit/submission/semantic/scene0707_00.txt").is_file()
