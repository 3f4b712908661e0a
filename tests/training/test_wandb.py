"""W&B runs, read back from their offline files."""

import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from stratformer.cli.main import main
from stratformer.training.run import wandb_run
from stratformer.training.settings import WandbSettings
from tests.training.runs import SEMANTIC, Crash, MeasureMemory, load, metrics, train, with_callback

RUN = ("logger=wandb", "logger.wandb.panel_points=500", "logger.wandb.upload_best=true", "checkpoint_every_steps=2")


def read_records(folder):
    """Parse a run's log: a 7-byte header, then records cut into fragments that never cross a 32 KiB block."""
    data, position, pending = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) < 7:
            position += room
        length, kind = struct.unpack_from("<HB", data, position + 4)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(pending)
            pending = b""


class OfflineRun:
    def __init__(self, folder):
        self.files = folder / "files"
        self.records = list(read_records(folder))
        self.info = next(record.run for record in self.records if record.HasField("run"))
        self.history = [self._items(record.history.item) for record in self.records if record.HasField("history")]
        self.latest = {key: value for row in self.history for key, value in row.items()}
        self.config = self._items(self.info.config.update)
        for record in self.records:
            self.config |= self._items(record.config.update)

    def media(self, key):
        return json.loads((self.files / self.latest[f"{key}.path"]).read_text())

    @staticmethod
    def _items(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_runs(folder):
    return [OfflineRun(run) for run in sorted(folder.glob("wandb/offline-run-*"))]


@pytest.fixture(scope="module", autouse=True)
def nobody_logged_in(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            patch.setenv(name, str(home / name))
        for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
            patch.delenv(name, raising=False)
        patch.setenv("WANDB_PROJECT", "from-variable")
        patch.setenv("WANDB_NAME", "named")
        wandb.teardown()
        yield
        wandb.teardown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run that crashed after its checkpoint of step 2 and was resumed."""
    folder = tmp_path_factory.mktemp("run")
    with pytest.raises(Crash):
        train(folder, *RUN, *with_callback("CrashAt", step=2))
    assert train(folder, *RUN, "resume=true") == 0
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return max(offline_runs(folder), key=lambda run: run.latest["trainer/global_step"])


def test_the_config_and_every_curve_are_there(run, folder):
    assert run.config["optimizer"]["lr"] > 0 and run.config["run"]["versions"]["torch"]
    curves = [f"train/{name}" for name in ("loss", "cross_entropy", "dice", "lr", "gradient_norm")]
    curves += ["speed/points_per_second", "speed/loader_wait_seconds", "memory/process_gb"]
    assert all(run.latest[name] > 0 for name in curves)
    assert run.latest["val/miou"] == metrics(folder)["miou"]
    assert run.latest["val_iou/wall"] == metrics(folder)["iou"]["wall"]


def test_the_class_table_and_the_confusion_matrix_hold_the_runs_scores(run, folder):
    scores = metrics(folder)
    assert {name: iou for name, iou, *_ in run.media("val/classes")["data"]} == scores["iou"]
    names, confusion = list(scores["iou"]), np.zeros((5, 6), int)
    for truth, predicted, count in run.media("val/confusion_table")["data"]:
        confusion[names.index(truth), names.index(predicted)] = count
    assert confusion.tolist() == scores["details"]["confusion"]


def test_the_3d_panels_are_capped_and_agree_with_each_other(run):
    panels = [np.array(run.media(f"scene_0/{name}")) for name in ("truth", "prediction", "error", "instances")]
    assert all(panel.shape == (500, 6) and np.array_equal(panel[:, :3], panels[0][:, :3]) for panel in panels)
    truth, prediction, error, _ = (panel[:, 3:] for panel in panels)
    assert np.array_equal((truth != prediction).any(1), error[:, 0] > error[:, 1])


def test_the_best_checkpoint_is_an_artifact(run):
    (model,) = [record.artifact for record in run.records if record.artifact.type == "model"]
    assert [entry.path for entry in model.manifest.contents] == ["best.ckpt"]


def test_a_resumed_run_keeps_its_id_and_wandbs_variables_count(folder):
    runs = offline_runs(folder)
    assert all(run.info.resume for run in runs)  # without which `wandb sync` keeps only one part's history
    assert {(run.info.project, run.info.display_name) for run in runs} == {("from-variable", "named")}
    assert len(runs) == 2 and {run.info.run_id for run in runs} == {load(folder)["stratformer"]["run"]["wandb"]["id"]}


def test_an_evaluation_is_its_own_job_in_the_runs_group(run, folder, tmp_path):
    assert main(["evaluate", f"checkpoint={folder}/checkpoints/best.ckpt", "logger=wandb", f"run_dir={tmp_path}"]) == 0
    (job,) = offline_runs(tmp_path)
    assert (job.info.job_type, job.info.run_group) == ("evaluation", run.info.run_group)
    assert job.info.run_id != run.info.run_id and job.latest["val/miou"] == metrics(tmp_path)["miou"]


def test_wandbs_folder_variable_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "scratch"))
    wandb_run.start_wandb(WandbSettings(mode="offline"), tmp_path / "run").experiment.finish()
    wandb.teardown()  # W&B keeps the variables that it has read
    assert list(tmp_path.glob("scratch/wandb/offline-run-*"))


def test_memory_is_flat_over_twenty_epochs(tmp_path):
    # Both readings follow step 10, where Lightning first sends the speed figures to the loggers and keeps them.
    two_steps_each = ["data.dataset.train_rooms=2", "data.draw=uniform", "validation.every_epochs=1"]
    length = ["trainer.max_steps=null", "trainer.max_epochs=20", *with_callback("MeasureMemory", steps=[12, 36])]
    assert train(tmp_path, "logger=wandb", "logger.wandb.panel_points=100", *two_steps_each, *length) == 0
    (early_tensors, early_bytes), (late_tensors, late_bytes) = MeasureMemory.readings
    assert late_tensors <= early_tensors and late_bytes < early_bytes + 30e6


@pytest.fixture
def refusing_server(monkeypatch):
    """Stands in for W&B on the loopback interface, and turns every request down."""

    class Refuse(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.requests += 1
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(401)

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as server:
        server.requests, server.host = 0, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{server.host}")
        monkeypatch.delenv("WANDB_MODE")
        wandb.teardown()
        yield server
        wandb.teardown()
        server.shutdown()


@pytest.mark.parametrize("login", [False, True])
def test_a_run_tries_the_server_only_with_a_login_and_falls_back(refusing_server, monkeypatch, tmp_path, login):
    (tmp_path / "netrc").write_text(f"machine {refusing_server.host} login user password {'0' * 40}" if login else "")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    run = wandb_run.start_wandb(WandbSettings(), tmp_path, id="same").experiment
    offline = run.settings.mode == "offline"
    run.finish()
    assert offline and (refusing_server.requests > 0) == login


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log"])
def test_a_logging_failure_does_not_end_training(monkeypatch, tmp_path, capsys, broken):
    def fail(*arguments, **options):
        raise OSError("out of order")

    monkeypatch.setattr(broken, fail)
    monkeypatch.setattr("lightning.pytorch.loggers.CSVLogger.save", fail)
    assert train(tmp_path, *SEMANTIC, "logger=[wandb,csv]") == 0
    assert load(tmp_path)["global_step"] == 3 and "out of order" in capsys.readouterr().err
