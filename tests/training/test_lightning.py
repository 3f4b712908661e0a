"""Lightning's own features, each by its effect."""

import csv
import logging
import shutil

import pytest
import torch
from lightning.pytorch import Callback

from stratformer.checkpoint.format import load_model
from stratformer.cli.main import main
from stratformer.training import SegmentationModule
from tests.training.runs import SEMANTIC, Crash, Watch, load, metrics, same_weights, train, with_callback

STOCK = "lightning.pytorch.callbacks"
HERE = "tests.training.test_lightning"
TWO_STEPS_AN_EPOCH = (*SEMANTIC, "data.dataset.train_rooms=2", "data.draw=uniform", "data.batch_points=400")


def column(folder, name):
    with next(folder.glob("csv/*/metrics.csv")).open() as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


class CountingModule(SegmentationModule):
    def validation_step(self, scenes, batch_idx):
        super().validation_step(scenes, batch_idx)
        self.log("val/scenes", len(scenes), reduce_fx="sum")


class Hooks(Callback):
    calls = ()

    def on_train_start(self, trainer, pl_module):
        Hooks.calls = []

    def on_train_epoch_end(self, trainer, pl_module):
        Hooks.calls.append((trainer.current_epoch, trainer.global_step))

    def on_validation_epoch_end(self, trainer, pl_module):
        self.log("val/doubled", 2 * trainer.callback_metrics["val/miou"])


@pytest.mark.parametrize(("averaging", "settings"), [("EMAWeightAveraging", {"decay": 0.5}), ("WeightAveraging", {})])
def test_averaged_weights_are_validated_saved_used_and_resumed(tmp_path, averaging, settings):
    run = ["optimizer.lr=0.05", "checkpoint_every_steps=1", *with_callback(f"{STOCK}.{averaging}", **settings)]
    assert train(tmp_path / "whole", *run, *with_callback("Watch")) == 0
    shares = (0.25, 0.25, 0.5) if settings else (1 / 3,) * 3
    for name, weight in load_model(tmp_path / "whole/checkpoints/best.ckpt").named_parameters():
        mean = sum(share * step["after"][name] for share, step in zip(shares, Watch.steps, strict=True))
        torch.testing.assert_close(weight.detach(), mean)
    assert main(["evaluate", f"checkpoint={tmp_path}/whole/checkpoints/best.ckpt", f"run_dir={tmp_path}/scores"]) == 0
    assert metrics(tmp_path / "scores")["scenes"] == metrics(tmp_path / "whole")["scenes"]
    if settings:
        with pytest.raises(Crash):
            train(tmp_path / "broken", *run, *with_callback("CrashAt", step=2))
        assert train(tmp_path / "broken", *run, "resume=true") == 0
        assert same_weights(load(tmp_path / "broken"), load(tmp_path / "whole"))


def test_hooks_run_and_what_they_log_is_plotted_against_optimiser_steps(tmp_path):
    run = [f"module._target_={HERE}.CountingModule", "data.dataset.held_out_rooms=2", *with_callback(f"{HERE}.Hooks")]
    run += ["trainer.accumulate_grad_batches=2", "+trainer.val_check_interval=2", "trainer.log_every_n_steps=1"]
    assert train(tmp_path, *SEMANTIC, *run, "logger=csv") == 0
    assert [step for step, _ in column(tmp_path, "train/loss")] == [1, 2, 3]
    assert column(tmp_path, "val/scenes") == [(2, 2), (3, 2)]
    assert column(tmp_path, "val/doubled") == [(step, 2 * score) for step, score in column(tmp_path, "val/miou")]


@pytest.mark.parametrize(
    ("step", "hook"), [(2, "on_train_epoch_end"), (3, "on_train_batch_start"), (4, "on_validation_start")]
)
def test_epochs_are_real_also_after_resuming(tmp_path, step, hook):
    run = [*TWO_STEPS_AN_EPOCH, "trainer.max_steps=7", "checkpoint_every_steps=1", "validation.every_epochs=2"]
    with pytest.raises(Crash):
        train(tmp_path, *run, *with_callback("CrashAt", step=step, hook=hook))
    watch = [*with_callback(f"{HERE}.Hooks"), *with_callback("Watch"), "logger=csv", "trainer.log_every_n_steps=3"]
    assert train(tmp_path, *run, *watch, "resume=true") == 0
    assert Hooks.calls == [call for call in [(0, 2), (1, 4), (2, 6), (3, 7)] if call[1] >= step]
    assert [each["epoch"] for each in Watch.steps] == [number // 2 for number in range(step, 7)]
    assert [number for number, _ in column(tmp_path, "val/miou")] == [4, 7]
    assert [number for number, _ in column(tmp_path, "train/loss")] == [n for n in (3, 6, 7) if n > step]


def test_an_extra_model_checkpoint_lies_in_the_run_folder_and_moves_with_it(tmp_path):
    extra = with_callback(f"{STOCK}.ModelCheckpoint", monitor="step", mode="max", save_top_k=2)
    extra += [f"+callbacks.epochs={{_target_:{STOCK}.ModelCheckpoint,every_n_epochs:1,save_last:true}}"]
    run = [*TWO_STEPS_AN_EPOCH, "trainer.max_steps=4", "validation.every_steps=1", *extra]
    with pytest.raises(Crash):
        train(tmp_path / "first_place", *run, *with_callback("CrashAt", step=3))
    moved = shutil.move(tmp_path / "first_place", tmp_path / "second_place")
    assert train(moved, *run, "resume=true") == 0
    files = sorted((tmp_path / "second_place/checkpoints").rglob("*.ckpt"))
    names = ["best", "epoch=1-step=3", "epoch=1-step=4", "epoch=1-step=4", "last", "last"]
    assert [file.stem for file in files] == names
    assert not any(b"_place" in file.read_bytes() for file in files)
    assert not load_model(files[1]).training


def test_early_stopping_ends_a_run_with_its_files(tmp_path):
    stop = with_callback(f"{STOCK}.EarlyStopping", monitor="val/miou", mode="max", stopping_threshold=-1)
    assert train(tmp_path, *SEMANTIC, "trainer.max_steps=9", "validation.every_steps=2", *stop) == 0
    assert load(tmp_path)["global_step"] == 2 and metrics(tmp_path)["miou"] is not None


def test_fast_dev_run_takes_one_step_validates_and_writes_nothing(tmp_path, capsys):
    run = [*SEMANTIC, "+trainer.fast_dev_run=true", "logger=[csv,wandb]", *with_callback("Watch")]
    assert train(tmp_path / "out", *run) == 0
    assert len(Watch.steps) == 1 and "mIoU" in capsys.readouterr().out and not (tmp_path / "out").exists()


def test_overfit_batches_repeats_the_same_crops(tmp_path):
    assert train(tmp_path, *SEMANTIC, "+trainer.overfit_batches=2", "trainer.max_steps=5", *with_callback("Watch")) == 0
    crops = [step["batches"][0].xyz.numpy().tobytes() for step in Watch.steps]
    assert crops == [*crops[:2], *crops[:2], crops[0]] and crops[0] != crops[1]
    assert "limited" in metrics(tmp_path)["details"]["note"]


def test_profilers_report(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    assert train(tmp_path / "a", *SEMANTIC, "trainer.max_steps=1", "+trainer.profiler=simple") == 0
    assert "validation_step" in caplog.text
    profiler = "+trainer.profiler={_target_:lightning.pytorch.profilers.SimpleProfiler,filename:times}"
    assert train(tmp_path / "b", *SEMANTIC, "trainer.max_steps=1", profiler) == 0
    assert "training_step" in (tmp_path / "b/fit-times.txt").read_text()


def test_max_time_counts_for_each_job_and_resuming_goes_on(tmp_path, monkeypatch):
    def elapsed(timer, stage=None):  # a step takes a minute
        return timer._offset + 60 * len(Watch.steps)

    monkeypatch.setattr(f"{STOCK}.Timer.time_elapsed", elapsed)
    run = [*SEMANTIC, "trainer.max_steps=5", *with_callback("Watch")]
    for reached in (2, 4, 5):
        Watch.steps = []
        assert train(tmp_path / "jobs", *run, "+trainer.max_time=00:00:02:00", "resume=true") == 0
        assert load(tmp_path / "jobs")["global_step"] == reached and metrics(tmp_path / "jobs")["miou"] is not None
    assert train(tmp_path / "whole", *run) == 0
    assert same_weights(load(tmp_path / "jobs"), load(tmp_path / "whole"))
