"""A run's files and settings, through the command."""

import csv
import json
import shutil
from functools import partial

import pytest
import torch
import yaml

from stratformer.checkpoint.format import Checkpoint
from stratformer.cli.main import main
from stratformer.data.demo import DemoDataset
from stratformer.training.run.folder import RunFolder
from tests.training.runs import SEMANTIC, TINY, Watch, load, metrics, same_weights, train, with_callback

AWKWARD = "a b,[é]'\"=${x}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert train(folder, "logger=csv") == 0
    return folder


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rooms") / AWKWARD
    DemoDataset(train_rooms=2, held_out_rooms=1, density=100).write(folder)
    return folder


def test_a_run_shorter_than_an_epoch_writes_all_its_files(run):
    assert load(run, "last")["global_step"] == load(run, "best")["global_step"] == 3
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["max_steps"] == 3
    assert metrics(run)["split"] == "val" and metrics(run)["checkpoint"].endswith("best.ckpt")


def test_evaluate_reproduces_the_runs_scores(run, tmp_path):
    assert main(["evaluate", f"checkpoint={run}/checkpoints/best.ckpt", "split=val", f"run_dir={tmp_path}"]) == 0
    for key in ("miou", "iou", "ap", "pq", "object_f1", "scenes"):
        assert metrics(tmp_path)[key] == metrics(run)[key]


def test_a_run_records_seed_versions_and_backend_but_no_path(run):
    facts = Checkpoint.load(run / "checkpoints/best.ckpt").run
    assert facts["seed"] == 0 and facts["versions"]["torch"] == torch.__version__ and "commit" in facts
    assert json.loads((run / "run.json").read_text())["backend"] == facts["backend"]
    assert run.name.encode() not in (run / "checkpoints/last.ckpt").read_bytes()


def test_the_csv_logger_gets_steps_and_validations(run):
    with next(run.glob("csv/*/metrics.csv")).open() as file:
        rows = list(csv.DictReader(file))
    assert float(rows[0]["train/loss"]) > 0 and float(rows[0]["speed/points_per_second"]) > 0
    assert (int(rows[-1]["step"]), float(rows[-1]["val/miou"])) == (3, metrics(run)["miou"])


def test_a_runs_config_repeats_it_and_another_seed_does_not(run, tmp_path):
    for seed in (0, 1):
        assert main(["train", f"experiment={run}/config.yaml", f"run_dir={tmp_path}/{seed}", f"seed={seed}"]) == 0
    assert same_weights(load(run), load(tmp_path / "0"))
    assert not same_weights(load(run), load(tmp_path / "1"))


def test_a_folder_with_checkpoints_is_left_alone(run, capsys):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert train(run) == 2
    assert "resume=true" in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}


def test_a_folder_in_use_is_refused(tmp_path, capsys):
    with RunFolder(tmp_path).claimed(resume=False):
        assert train(tmp_path) == 2
    assert "Another run" in capsys.readouterr().err


def test_runs_without_a_run_dir_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for extra in ([], [], ["resume=true"]):
        assert main(["train", *TINY, *SEMANTIC, "trainer.max_steps=1", *extra]) == 0
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["demo", "demo-2"]


def test_paths_are_literal_and_an_experiment_file_may_lie_anywhere(rooms, tmp_path, capsys):
    experiment, out = tmp_path / f"{AWKWARD}.yaml", tmp_path / AWKWARD
    experiment.write_text("defaults: [demo, _self_]\nloss: {class_weights: {ball: 2}, lovasz_weight: 1}\n")
    assert train(out, f"experiment={experiment}", f"data.root={rooms}", "logger=csv") == 0
    assert yaml.safe_load((out / "config.yaml").read_text(encoding="utf-8"))["data"]["root"] == str(rooms)
    assert "train/lovasz" in next(out.glob("csv/*/metrics.csv")).read_text()
    printed = capsys.readouterr()
    assert "mIoU" in printed.out and "attention backend" in printed.err and "\r" not in printed.err


class StepsTaken:
    """An error that grows with training."""

    names, higher_is_better = ("steps",), False

    def __init__(self, classes):
        pass

    def count(self, scene):
        return {"steps": len(Watch.steps)}

    def scores(self, totals):
        return totals


@pytest.mark.parametrize(("report", "step"), [("best", 1), ("last", 3)])
def test_metrics_describe_the_reported_checkpoint(tmp_path, report, step):
    chosen = [f"+evaluation.metrics.mine._target_={__name__}.StepsTaken", "validation.monitor=steps"]
    chosen += ["validation.every_steps=1", f"validation.report={report}"]
    assert train(tmp_path, *SEMANTIC, *chosen, *with_callback("Watch")) == 0
    assert load(tmp_path, report)["stratformer"]["scores"]["steps"] == step
    assert load(tmp_path, report)["global_step"] == step and load(tmp_path, "last")["global_step"] == 3
    assert (tmp_path / "checkpoints/best.ckpt").exists() == (report == "best")
    assert metrics(tmp_path)["steps"] == step and metrics(tmp_path)["checkpoint"].endswith(f"{report}.ckpt")


def test_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert train(tmp_path, *SEMANTIC) == 0
    printed = capsys.readouterr().err
    assert "\r" in printed and "0/3" in printed and printed.count("validation at step 3") == 1


def test_epochs_set_the_length_and_the_schedule_spans_it(tmp_path):
    assert train(tmp_path, *SEMANTIC, "trainer.max_steps=null", "trainer.max_epochs=2", *with_callback("Watch")) == 0
    names = [name for step in Watch.steps for batch in step["batches"] for name in batch.names]
    assert len(set(names)) == 4 and sorted(names[: len(names) // 2]) == sorted(names[len(names) // 2 :])
    assert Watch.steps[-1]["lr"] < 1e-4 * max(step["lr"] for step in Watch.steps)


@pytest.mark.slow
def test_a_compiled_run_follows_the_eager_one_and_keeps_the_weights_names(tmp_path, monkeypatch):
    graphs, losses = [], []

    def count(graph, inputs):  # generating code is slow, and the models' own tests cover it
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=count))
    for name in ("false", "true"):
        assert train(tmp_path / name, *SEMANTIC, f"compile={name}", *with_callback("Watch")) == 0
        losses.append([float(step["outputs"]["loss"]) for step in Watch.steps])
    assert len(graphs) == 1 and losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert load(tmp_path / "true")["state_dict"].keys() == load(tmp_path / "false")["state_dict"].keys()


def test_mixed_precision_follows_full_precision(tmp_path):
    losses, precision = [], "bf16-mixed"
    for name in ("32-true", precision):
        assert train(tmp_path / name, *SEMANTIC, f"trainer.precision={name}", *with_callback("Watch")) == 0
        losses.append([float(step["outputs"]["loss"]) for step in Watch.steps])
    assert losses[0] != losses[1] and losses[1] == pytest.approx(losses[0], rel=0.05)
    assert train(tmp_path / "panoptic", f"trainer.precision={precision}", *with_callback("Watch")) == 0
    assert not any(step["outputs"]["skipped"] for step in Watch.steps)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["trainer.max_step=5"], "Did you mean 'trainer.max_steps'"),
        (["lr=0.1"], "Did you mean 'optimizer.lr'"),
        (["+optimiser.lr=0.1"], "Did you mean 'optimizer'"),
        (["+schedule.warm_up=3"], "Did you mean 'schedule.warmup'"),
        (["+loss.smoothing=0.1"], "loss.label_smoothing"),
        (["loss.lovasz_weight=high"], "loss.lovasz_weight"),
        (["experiment=demmo"], "Did you mean 'demo'"),
        (["experiment=missing.yaml"], "missing.yaml does not exist"),
        (["logger=cvs"], "csv"),
        (["seed=1,2"], "--multirun"),
        (["seed=(1"], "Cannot read 'seed=(1'"),
        (["seed=${nothing}"], "nothing"),
        (["optimizer=adam"], "adamw, sgd"),
        (["optimizer.betas=[2,3]"], "beta"),
        (["optimizer=sgd", "+optimizer.momentm=1"], "optimizer.momentum"),
        (["hydra/launcher=basic"], "--multirun"),
        (["hydra.run.dir=elsewhere"], "Give one of them"),
        (["trainer.num_nodes=2"], "srun"),
        (["+model.freeze=backbone"], "init_from"),
        (with_callback("lightning.pytorch.callbacks.StochasticWeightAveraging", swa_lrs=0.1), "EMAWeightAveraging"),
        (["stray"], "KEY=VALUE"),
        (["trainer.max_steps=many"], "trainer.max_steps='many'"),
        (["trainer.max_steps=0"], "trainer.max_steps=0"),
        (["trainer.precision=bf16-true"], "trainer.precision"),
        (["trainer.sync_batchnorm=true"], "needs GPUs"),
        (["+trainer.limit_val_batches=0"], "validation.max_points"),
        (["schedule.name=linear"], "'one_cycle', 'cosine' or 'step'"),
        (["loss.class_weights=[1,2]"], "floor, wall"),
        (["+loss.class_weights={flor:2}"], "floor"),
        (["model=semantic", "validation.monitor=ap"], "validation.monitor"),
        (["model._target_=nowhere.Model"], "nowhere"),
        (["init_from=missing.ckpt"], "missing.ckpt"),
        (["data.root=no such folder"], "no such folder"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_no_folder(tmp_path, capsys, overrides, expected):
    assert train(tmp_path / "out", *overrides) == 2
    message = capsys.readouterr().err
    assert expected in message and len(message.splitlines()) <= 3 and not (tmp_path / "out").exists()


def test_bad_data_gets_a_short_message(rooms, tmp_path, capsys):
    empty = shutil.copytree(rooms, tmp_path / "empty", ignore=lambda folder, names: names * folder.endswith("val"))
    for overrides, expected in [
        ([f"data.root={empty}"], "val"),
        ([f"data.root={rooms}", "data.label_field=category"], "category"),
        ([f"data.root={rooms}", *SEMANTIC, "data.instance_field=null", "data.classes=[floor,wall]"], "room_"),
    ]:
        assert train(tmp_path / "out", *overrides) == 2
        message = capsys.readouterr().err
        assert expected in message and len(message.splitlines()) <= 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_names_the_way_out(tmp_path, capsys):
    assert train(tmp_path, "trainer=gpu") == 2
    assert "trainer=cpu" in capsys.readouterr().err
