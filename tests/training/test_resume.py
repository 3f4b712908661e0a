"""Runs that are killed, signalled or crash, and continue to the same weights."""

import random
import shutil
import signal
import sys
import time

import pytest
import torch

from stratformer.data.sampling.training_set import TrainingSet
from stratformer.errors import InputError
from stratformer.training.callbacks.interruption import Interrupted
from tests.training.runs import Crash, arguments, load, metrics, process, same_weights, train, with_callback

RUN = ("trainer.max_steps=9", "checkpoint_every_steps=2", "validation.every_steps=5", "model.decoder.dropout=0.1")

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and fork")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    assert train(folder, *RUN) == 0
    return folder


def assert_resumes_to(reference, folder, *overrides):
    assert train(folder, *RUN, "resume=true", *overrides) == 0
    for name in ("last", "best"):
        assert same_weights(load(folder, name), load(reference, name))
    assert metrics(folder)["scenes"] == metrics(reference)["scenes"]


@pytest.mark.parametrize(
    ("step", "hook"),
    [(1, "on_train_batch_start"), (7, "on_train_batch_start"), (5, "on_validation_start"), (9, "on_validation_start")],
)
def test_a_crash_at_any_point_loses_nothing(reference, tmp_path, step, hook):
    with pytest.raises(Crash):
        train(tmp_path, *RUN, *with_callback("CrashAt", step=step, hook=hook))
    assert_resumes_to(reference, tmp_path)


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_stop_signal_to_the_whole_job_saves_the_step(reference, tmp_path, name):
    handler = signal.getsignal(signal.SIGTERM)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell job ignores it
    with pytest.raises(Interrupted) as stop:
        train(tmp_path, *RUN, "loader.workers=1", *with_callback("SignalAt", step=2, name=name, workers=True))
    signal.signal(signal.SIGINT, previous)
    assert stop.value.code == 128 + getattr(signal, name) and signal.getsignal(signal.SIGTERM) == handler
    assert load(tmp_path)["global_step"] == 3
    assert_resumes_to(reference, tmp_path, "loader.workers=2")


@pytest.mark.slow
def test_a_killed_process_with_spawned_workers_resumes_bit_for_bit(reference, tmp_path):
    command = arguments(tmp_path, *RUN, "loader.workers=1", "loader.start_method=spawn")
    with process("-m", "stratformer", *command) as child:
        while not (tmp_path / "checkpoints/last.ckpt").exists():
            assert child.poll() is None, child.stdout.read()
            time.sleep(0.01)
        time.sleep(random.Random(0).uniform(0, 0.1))
    assert_resumes_to(reference, tmp_path)


def test_resuming_a_finished_run_changes_nothing(reference, tmp_path, capsys):
    folder = shutil.copytree(reference, tmp_path / "moved")
    before = (folder / "checkpoints/last.ckpt").read_bytes()
    assert_resumes_to(reference, folder)
    assert (folder / "checkpoints/last.ckpt").read_bytes() == before and "mIoU" in capsys.readouterr().out


def test_resuming_another_run_says_what_differs(reference, capsys):
    config = (reference / "config.yaml").read_text()
    changes = ["optimizer.lr=0.5", "data.dataset.density=90"]
    assert train(reference, *RUN, "resume=true", *changes) == 2
    message = capsys.readouterr().err
    assert "is now 0.5" in message and "points per class" in message
    assert (reference / "config.yaml").read_text() == config


def test_a_failed_write_keeps_the_previous_checkpoint(reference, tmp_path, monkeypatch, capsys):
    save = torch.save

    def fill_the_disk(content, file):
        if content["global_step"] > 2:
            file.write(b"half")
            raise OSError(28, "No space left on device")
        save(content, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill_the_disk)
        assert train(tmp_path, *RUN) == 1
    assert "No space left" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["last.ckpt"]
    assert_resumes_to(reference, tmp_path)


@posix_only
def test_an_error_in_a_loader_worker_comes_without_its_traceback(tmp_path, monkeypatch, capsys):
    def refuse(self, key):
        raise InputError("room.ply has changed.")

    monkeypatch.setattr(TrainingSet, "__getitem__", refuse)
    assert train(tmp_path, "loader.workers=1", "loader.start_method=fork") == 2
    message = capsys.readouterr().err
    assert message.endswith("error: room.ply has changed.\n") and "Traceback" not in message
