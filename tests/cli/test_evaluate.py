"""`stratformer evaluate`."""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from stratformer.cli.main import main
from tests.inference.scans import SURVEY_CLASSES, rooms_checkpoint, survey, survey_checkpoint
from tests.training.runs import LOOPBACK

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
        ("data.classes=[{name:a,codes:[2,3]},{name:b,codes:[4,5,6]}]", "'vegetation' is in 2"),
        ("data.classes=[{name:a,codes:[2,3,4,5,6]},{name:b,codes:17}]", "cannot predict 'b'"),
        ("overwrite=maybe", "overwrite='maybe'"),
        ("+data.voxel_size=1", "no setting 'data.voxel_size'"),
        ("logger=csv", "wandb or none"),
        ("pool=true", "several checkpoints"),
        ("trainer.devices=0", "devices"),
        ("checkpoint=nowhere.ckpt", "does not exist"),
    ],
)
def test_mistakes(folder, tmp_path, capsys, override, message):
    assert main(["evaluate", *on_survey(folder, "survey"), f"run_dir={tmp_path}", override]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.rglob("*.json"))


def refusal(capsys, *overrides):
    assert main(["evaluate", *map(str, overrides)]) == 2
    return capsys.readouterr().err


def rows(run_dir):
    with (run_dir / "comparison.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("existing", "more"),
    [("metrics.json", []), ("report.html", []), ("submission/semantic/a.txt", ["submission=true"])],
)
def test_existing_results_are_kept_unless_asked(folder, tmp_path, capsys, existing, more):
    (tmp_path / existing).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / existing).write_text("mine")
    assert "overwrite=true" in refusal(capsys, *on_survey(folder, "survey"), f"run_dir={tmp_path}", *more)
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["mine"]
    evaluate(tmp_path, *on_survey(folder, "survey"), "overwrite=true", *more)
    assert (tmp_path / existing).read_text("utf-8") != "mine"


def test_rows_of_one_table_are_on_the_same_scenes_and_truth(folder, tmp_path, capsys):
    assert "different scenes (a, sub/b)" in refusal(capsys, *on_survey(folder, "fold0", "fold1"), f"run_dir={tmp_path}")
    fewer = {**SURVEY_CLASSES, "ignore": [3, 4]}
    fewer["classes"] = [
        {"name": entry["name"], "codes": code} for entry, code in zip(fewer["classes"], (2, 5, 6), strict=True)
    ]
    survey_checkpoint(classes=fewer).save(folder / "fewer.ckpt")
    assert "differ in data.classes" in refusal(capsys, *on_survey(folder, "survey", "fewer"), f"run_dir={tmp_path}")
    assert "twice" in refusal(capsys, *on_survey(folder, "survey", "fold0"), "pool=true", f"run_dir={tmp_path}")
    assert not list(tmp_path.iterdir())


def test_a_copy_is_no_different_and_names_stay_text(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(folder / "survey.ckpt", "=1+<i>.ckpt")
    assert main(["evaluate", *on_survey(folder, "survey"), "checkpoint==1+<i>.ckpt", "run_dir=out"]) == 0
    _, copy = rows(tmp_path / "out")
    assert copy["checkpoint"] == "'=1+<i>.ckpt"
    assert (copy["miou_verdict"], copy["ties"]) == ("no difference", "2") and "no difference" in capsys.readouterr().out
    assert "=1+&lt;i&gt;.ckpt" in (tmp_path / "out" / "comparison.html").read_text("utf-8")


def test_seeds_are_grouped_and_the_settings_that_differ_are_shown(folder, tmp_path, capsys):
    for number, (seed, rate) in enumerate([(0, 0.1), (1, 0.1), (0, 0.2)]):
        run = {"settings": {"seed": seed, "optimizer.lr": rate, "data.passes": 1}}
        replace(survey_checkpoint(number), run=run).save(tmp_path / f"{number}.ckpt")
    assert main(["evaluate", f"checkpoint={tmp_path}/*.ckpt", *on_survey(folder), f"run_dir={tmp_path / 'out'}"]) == 0
    table, printed = rows(tmp_path / "out"), capsys.readouterr().out
    assert [(row["group"], row["setting/optimizer.lr"]) for row in table] == [("0", "0.1"), ("0", "0.1"), ("1", "0.2")]
    first, second, third = (float(row["miou"]) for row in table)
    assert float(table[0]["miou_group_spread"]) == pytest.approx(np.std([first, second], ddof=1))
    assert float(table[2]["miou_group_difference"]) == pytest.approx(third - (first + second) / 2)
    assert "setting/data.passes" not in table[0] and float(table[0]["microseconds_per_point"]) > 0
    assert "#0, #1 differ only by seed" in printed and "too few" in printed


def test_scans_that_were_trained_on_are_not_passed_off_as_held_out(tmp_path, capsys):
    for seed, name in enumerate(["data/train/a", "data/val/b", "new/c"]):
        (tmp_path / name).parent.mkdir(parents=True)
        survey(600, seed, side=10).write(tmp_path / f"{name}.laz")
    survey(600, 0, side=10).write(tmp_path / "new" / "renamed.las")
    small = ["trainer.max_steps=1", "data.batch_points=600", "loader.workers=0", "logger=none", "threads=1"]
    assert main(["train", "experiment=lidar", f"data.root={tmp_path / 'data'}", f"run_dir={tmp_path}/run", *small]) == 0
    checkpoint = f"checkpoint={tmp_path}/run/checkpoints/last.ckpt"
    message = refusal(capsys, checkpoint, f"data.root={tmp_path}", "split=new", f"run_dir={tmp_path}/refused")
    assert "trained on 1 of the 2 scenes (renamed)" in message
    skipped = evaluate(tmp_path / "skipped", checkpoint, f"data.root={tmp_path}/new", "trained_scans=skip")
    assert list(skipped["scenes"]) == ["c"] and "renamed" in skipped["details"]["note"]
    scored = evaluate(tmp_path / "scored", checkpoint, f"data.root={tmp_path}/data", "split=train")
    assert scored["details"]["scenes"]["a"]["trained_on"]
    assert "NOT a held-out" in capsys.readouterr().out
    assert "NOT a held-out" in (tmp_path / "scored" / "report.html").read_text("utf-8")


def test_a_classification_that_predict_wrote_is_no_truth(folder, tmp_path, capsys):
    checkpoint = folder / "survey.ckpt"
    assert main(["predict", *map(str, [checkpoint, folder / "data", "-o", tmp_path / "own", "--classification"])]) == 0
    arguments = [f"checkpoint={checkpoint}", f"data.root={tmp_path / 'own'}", "split=test"]
    assert "against themselves" in refusal(capsys, *arguments, f"run_dir={tmp_path}")
    assert evaluate(tmp_path, *arguments, "checked=true")["oa"] > 0.9


def test_nothing_is_logged_where_a_checkpoint_says(folder, tmp_path, monkeypatch):
    started = []

    def init(**address):
        started.append(address)
        raise RuntimeError("no W&B here")

    monkeypatch.setattr("wandb.init", init)
    address = {"id": "x", "name": "run", "entity": "strangers", "project": "theirs", "group": "trials"}
    replace(survey_checkpoint(), run={"wandb": address}).save(tmp_path / "given.ckpt")
    arguments = [f"checkpoint={tmp_path / 'given.ckpt'}", *on_survey(folder)]
    evaluate(tmp_path / "default", *arguments)
    assert not started
    evaluate(tmp_path / "asked", *arguments, "logger=wandb")
    assert started and "strangers" not in str(started) and "theirs" not in str(started)


def test_a_flat_folder_of_new_scans_is_scored_whole(folder, tmp_path):
    metrics = evaluate(tmp_path, f"checkpoint={folder / 'fold0.ckpt'}", f"data.root={folder / 'data' / 'test'}")
    assert (metrics["split"], list(metrics["scenes"])) == ("all", ["a", "sub/b"])
    assert any(text.startswith("data.root=") for text in metrics["details"]["overrides"])
    assert len({facts["hash"] for facts in metrics["details"]["scenes"].values()}) == 2


@pytest.mark.parametrize("above", ["codes:[3,4,5,6]", "codes:[3,4,5,6],from:[vegetation,building]"])
def test_coarser_classes_join_rows_and_columns_of_the_confusion(folder, tmp_path, above):
    fine = np.array(evaluate(tmp_path / "fine", *on_survey(folder, "survey"))["details"]["confusion"])
    coarse = evaluate(
        tmp_path, *on_survey(folder, "survey"), f"data.classes=[{{name:up,{above}}},{{name:low,codes:2}}]"
    )
    expected = [[fine[1:, 1:3].sum(), fine[1:, 0].sum(), 0], [fine[0, 1:3].sum(), fine[0, 0], 0]]
    assert coarse["details"]["confusion"] == expected and list(coarse["iou"]) == ["up", "low"]


def test_split_classes_count_as_the_class_that_they_came_from(folder, tmp_path):
    split = [{"name": name, "codes": code, "from": "up"} for name, code in (("tree", 20), ("roof", 21))]
    survey_checkpoint(classes={"classes": [{"name": "ground", "codes": 2}, *split]}).save(tmp_path / "split.ckpt")
    both = [*on_survey(folder, "survey"), f"checkpoint={tmp_path / 'split.ckpt'}", f"run_dir={tmp_path}"]
    assert main(["evaluate", *both, "data.classes=[{name:ground,codes:2},{name:up,codes:[3,4,5,6]}]"]) == 0
    assert rows(tmp_path)[1]["miou_verdict"] == "no difference"


def test_coarser_things_keep_their_objects(folder, tmp_path):
    checkpoint = f"checkpoint={folder / 'rooms.ckpt'}"
    fine = evaluate(tmp_path / "fine", checkpoint)
    coarse = evaluate(tmp_path, checkpoint, "data.classes=[{name:room,codes:[0,1]},{name:thing,codes:[2,3,4]}]")
    assert coarse["object_f1"] == fine["object_f1"] and coarse["oa"] > fine["oa"]
    assert coarse["details"]["class_ap"]["room"] is None


def test_a_sweep_over_post_processing_runs_the_network_once(folder, tmp_path, capsys):
    checkpoint, calls = f"checkpoint={folder / 'rooms.ckpt'}", []
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
        alone = evaluate(tmp_path / "alone", checkpoint, "+instances.min_object_voxels=9")
        once = len(calls)
        sweep = ["--multirun", checkpoint, "+instances.min_object_voxels=3,9", f"run_dir={tmp_path / 'sweep'}"]
        assert main(["evaluate", *sweep]) == 0
    first, second = (json.loads((tmp_path / "sweep" / job / "metrics.json").read_text()) for job in "01")
    assert len(calls) == 2 * once and scores(second, PANOPTIC) == scores(alone, PANOPTIC) != scores(first, PANOPTIC)
    assert second["details"]["settings"]["instances"]["min_object_voxels"] == 9
    assert "min_object_voxels=9" in capsys.readouterr().out.splitlines()[-1] and not list(tmp_path.rglob(".*"))


def test_a_metric_from_a_config_folder_and_hydras_own_run_folder(folder, tmp_path, capsys, monkeypatch):
    (tmp_path / "metric").mkdir()
    (tmp_path / "metric" / "top.yaml").write_text("# @package evaluation.metrics.top\n_target_: top_metric.Top\n")
    (tmp_path / "top_metric.py").write_text(
        "class Top:\n"
        "    names = ('top',)\n"
        "    def __init__(self, classes): pass\n"
        "    def count(self, scene): return {'z': [scene.xyz[:, 2].max()]}\n"
        "    def scores(self, totals): return {'top': max(totals['z'])}\n"
    )
    monkeypatch.setattr("sys.path", [*sys.path])
    arguments = ["--config-dir", str(tmp_path), "+metric=top", f"hydra.run.dir={tmp_path / 'out'}"]
    assert main(["evaluate", *on_survey(folder, "survey"), *arguments]) == 0
    assert 2.9 < json.loads((tmp_path / "out" / "metrics.json").read_text())["top"] < 3

    replace(survey_checkpoint(), evaluation={"metrics": {"top": {"_target_": "top_metric.Top"}}}).save(tmp_path / "a")
    stored = [f"checkpoint={tmp_path / 'a'}", *on_survey(folder)]
    assert "allow_import" in refusal(capsys, *stored, f"run_dir={tmp_path / 'refused'}")
    assert "top" in evaluate(tmp_path / "allowed", *stored, "allow_import=true")
    assert "top" not in evaluate(tmp_path / "dropped", *stored, "+evaluation.metrics.top=null")


def test_from_python(folder, tmp_path):
    from stratformer import evaluation

    written = evaluate(tmp_path, *on_survey(folder, "survey"))
    settings = {"split": "test", "data": {"root": folder / "data"}}
    assert scores(evaluation.evaluate(folder / "survey.ckpt", **settings), SEMANTIC) == scores(written, SEMANTIC)
    folds = evaluation.compare([folder / "fold0.ckpt", folder / "fold1.ckpt"], pool=True, **settings)
    assert folds.rows[-1]["miou"] == written["miou"]


@pytest.mark.slow
def test_ranks_of_a_launcher_count_each_scene_once(folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = {**os.environ, **LOOPBACK, "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "stratformer", "evaluate", *on_survey(folder, "fold0", "fold1"), "pool=true"]
    ranks = [subprocess.Popen([*command, f"run_dir={tmp_path}"], env={**launcher, "RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]  # The second never has a scene.
    finally:
        for rank in ranks:
            rank.kill()
    alone = evaluate(tmp_path / "alone", *on_survey(folder, "survey"))
    assert scores(json.loads((tmp_path / "metrics.json").read_text()), SEMANTIC) == scores(alone, SEMANTIC)
