"""`stratformer evaluate` and `stratformer score`."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from stratformer.cli.main import main
from stratformer.data.demo import DemoDataset
from tests.inference.scans import rooms_checkpoint, survey, survey_checkpoint

SEMANTIC = {"miou", "macc", "oa", "iou"}
PANOPTIC = SEMANTIC | {"ap", "ap50", "ap25", "pq", "object_f1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate") / "a b, [é]=1"
    (folder / "data" / "test" / "sub").mkdir(parents=True)
    for seed, name in enumerate(["a", "sub/b"]):
        survey(600, seed, side=10).write(folder / "data" / "test" / f"{name}.laz")
        splits = {"kind": "folder", "splits": {"test": [f"test/{name}.laz"]}}
        replace(survey_checkpoint(), dataset=splits).save(folder / f"fold{seed}.ckpt")
    survey_checkpoint().save(folder / "survey.ckpt")
    rooms_checkpoint().save(folder / "rooms.ckpt")
    return folder


def evaluate(run_dir, *overrides):
    assert main(["evaluate", f"run_dir={run_dir}", *overrides]) == 0
    return json.loads((run_dir / "metrics.json").read_text())


def on_survey(folder, *names):
    return [*(f"checkpoint={folder / name}.ckpt" for name in names), f"data.root={folder / 'data'}", "split=test"]


def scores(metrics, keys):
    return [{key: part[key] for key in keys} for part in (metrics, *metrics["scenes"].values())]


def test_the_contract(folder, tmp_path, capsys):
    metrics = evaluate(tmp_path, *on_survey(folder, "survey"))
    assert set(metrics) == {"format_version", "split", "checkpoint", "protocol", "scenes", "details"} | SEMANTIC
    assert (metrics["split"], metrics["checkpoint"]) == ("test", str(folder / "survey.ckpt"))
    assert list(metrics["scenes"]) == ["a", "sub/b"] and set(metrics["scenes"]["a"]) == SEMANTIC
    assert np.sum(metrics["details"]["confusion"]) == 1200
    assert "vegetation" in capsys.readouterr().out and "vegetation" in (tmp_path / "report.html").read_text("utf-8")


def test_the_scores_of_a_training_run_are_not_replaced(folder, tmp_path, capsys):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "best.ckpt").touch()
    (tmp_path / "metrics.json").write_text("val scores")
    assert main(["evaluate", *on_survey(folder, "survey"), f"run_dir={tmp_path}"]) == 2
    assert "is a training run" in capsys.readouterr().err and (tmp_path / "metrics.json").read_text() == "val scores"


def test_the_demo_needs_only_its_checkpoint(folder, tmp_path):
    metrics = evaluate(tmp_path, f"checkpoint={folder / 'rooms.ckpt'}", "evaluation.protocol=tta", "num_queries=4")
    assert metrics["protocol"] == "tta" and len(metrics["scenes"]) == 3
    assert set(metrics["scenes"]["room_00"]) == PANOPTIC and all(0 <= metrics[key] <= 1 for key in PANOPTIC - {"iou"})


def test_truth_without_instances_gives_semantic_scores(folder, tmp_path):
    metrics = evaluate(tmp_path, f"checkpoint={folder / 'rooms.ckpt'}", "data.instance_field=false", "trainer=cpu")
    assert PANOPTIC & set(metrics) == SEMANTIC


def test_folds_are_compared_and_pooled(folder, tmp_path):
    whole = evaluate(tmp_path / "whole", *on_survey(folder, "survey"))
    pooled = evaluate(tmp_path, *on_survey(folder, "fold0", "fold1"), "pool=true")
    assert scores(pooled, SEMANTIC) == scores(whole, SEMANTIC)
    with (tmp_path / "comparison.csv").open(encoding="utf-8") as file:
        assert [float(row["miou"]) for row in csv.DictReader(file)] == [
            *(scene["miou"] for scene in whole["scenes"].values()),
            whole["miou"],
        ]
    assert list(json.loads((tmp_path / "1" / "metrics.json").read_text())["scenes"]) == ["sub/b"]


@pytest.mark.slow
def test_two_processes_give_the_metrics_of_one(folder, tmp_path):
    checkpoint = f"checkpoint={folder / 'rooms.ckpt'}"
    one, two = (evaluate(tmp_path / str(n), checkpoint, f"trainer.devices={n}") for n in (1, 2))
    assert scores(one, PANOPTIC) == scores(two, PANOPTIC)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("split=train", "train does not exist"),
        ("evaluation.protocol=best", "'single', 'tta' or 'voting'"),
        ("tiling.max_point=5", "tiling.max_points"),
        ("data.label_field=label", "no label field 'label'"),
        ("data.classes=[{name:a,codes:2}]", "ground, vegetation, building"),
        ("num_queries=5", "semantic"),
        ("pool=true", "several checkpoints"),
        ("trainer.devices=0", "devices"),
        ("checkpoint=nowhere.ckpt", "does not exist"),
    ],
)
def test_mistakes(folder, tmp_path, capsys, override, message):
    assert main(["evaluate", *on_survey(folder, "survey"), f"run_dir={tmp_path}", override]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.rglob("*.json"))


def score(run_dir, *arguments):
    assert main(["score", *map(str, arguments), "-o", str(run_dir)]) == 0
    return json.loads((run_dir / "metrics.json").read_text())


def test_scoring_predicted_files_reproduces_evaluate(folder, tmp_path):
    DemoDataset(train_rooms=1, held_out_rooms=2, density=60).write(tmp_path / "rooms")
    checkpoint = folder / "rooms.ckpt"
    tiled = evaluate(tmp_path, f"checkpoint={checkpoint}", f"data.root={tmp_path / 'rooms'}", "tiling.max_points=300")
    arguments = [checkpoint, tmp_path / "rooms" / "val", "-o", tmp_path / "out", "--tile-points", 300]
    assert main(["predict", *map(str, arguments)]) == 0
    keys = SEMANTIC | {"pq", "object_f1"}
    assert scores(score(tmp_path, tmp_path / "out", "--checkpoint", checkpoint), keys) == scores(tiled, keys)


def test_scoring_against_other_files(folder, tmp_path, capsys):
    truth = folder / "data" / "test"
    arguments = ["--experiment", "lidar", "--field", "classification"]
    metrics = score(tmp_path, truth, "--truth", truth, *arguments)
    assert (metrics["miou"], metrics["protocol"], metrics["checkpoint"]) == (1, "files", None)
    survey(10).write(tmp_path / "a.las")
    for wrong, message in [
        ([truth], "against itself"),
        ([tmp_path / "a.las", "--truth", truth], "'sub/b' has no prediction"),
        ([tmp_path / "a.las", "--truth", truth / "a.laz"], "10 rows"),
    ]:
        assert main(["score", *map(str, wrong), *arguments]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["--classification"]])
def test_a_classification_that_predict_wrote_is_not_taken_for_truth_silently(folder, tmp_path, capsys, options):
    checkpoint, output = str(folder / "survey.ckpt"), str(tmp_path / "a.laz")
    assert main(["predict", checkpoint, str(folder / "data" / "test" / "a.laz"), "-o", output, *options]) == 0
    score(tmp_path, output, "--checkpoint", checkpoint)
    assert ("--truth" in capsys.readouterr().err) == bool(options)
