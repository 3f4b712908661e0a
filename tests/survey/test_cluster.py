"""A real scheduler and real workers, on the loopback."""

import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from stratformer.cli.main import main
from stratformer.errors import InputError
from stratformer.survey import predict_files, read_status
from tests.survey.folders import files, same_labels, write_tile

distributed = pytest.importorskip("distributed")


@pytest.fixture
def tiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(12):
        write_tile(Path(f"tiles/{index:02}.laz"), index % 4, index // 4, count=150)


@pytest.fixture
def threads():
    """A cluster inside this process, whose workers therefore share its monkeypatches."""
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


@pytest.mark.slow
def test_a_survey_is_finished_though_a_worker_is_killed(model, tiles, tmp_path):
    def kill_a_busy_worker():
        while not list(Path("out").glob("*.laz")) and not ended.wait(0.005):
            continue
        workers[0].kill()

    (elsewhere := tmp_path / "elsewhere").mkdir()
    with ExitStack() as cleanup:

        def start(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
            command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", "scheduler.json"]
            process = cleanup.enter_context(subprocess.Popen(command, cwd=elsewhere, stderr=subprocess.DEVNULL))
            cleanup.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        workers = [start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        with distributed.Client(scheduler_file=str(elsewhere / "scheduler.json"), timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address
        cleanup.callback((ended := threading.Event()).set)
        threading.Thread(target=kill_a_busy_worker).start()
        assert main(["predict", model, "tiles", "-o", "out", "--scheduler", address]) == 0
        assert workers[0].wait(10) and workers[1].poll() is None
    assert main(["status", "out"]) == main(["predict", model, "tiles", "-o", "plain"]) == 0
    assert all(same_labels(f"out/{name}", f"plain/{name}") for name in files(Path("tiles")))


@pytest.mark.slow
def test_local_workers(model, tiles):
    assert main(["predict", model, "tiles/0[01].laz", "-o", "out", "--devices", "2"]) == 0
    assert main(["predict", model, "tiles/0[01].laz", "-o", "plain"]) == 0
    assert same_labels("out/00.laz", "plain/00.laz")


def test_a_worker_that_cannot_see_the_files_is_named_before_any_work(model, tiles, threads, monkeypatch):
    monkeypatch.setattr("stratformer.survey.plans.Plan.save", lambda *_: Path("on another disk"))
    with pytest.raises(InputError, match=r"worker tcp://127.0.0.1:\d+ cannot see on another disk"):
        predict_files(model, "tiles", "out", scheduler=threads.scheduler_address)
    assert files(Path("out")) == []


def test_a_file_that_kills_its_workers_is_given_up(model, tiles, threads, monkeypatch):
    from stratformer.survey import cluster

    def die_on_one(call, run=cluster._Call.__call__):
        if getattr(call._item, "source", Path()).name != "01.laz":
            return run(call)
        raise distributed.KilledWorker(call._key, SimpleNamespace(address=""), 3)

    monkeypatch.setattr(cluster._Call, "__call__", die_on_one)
    predict_files(model, "tiles/0[012].laz", "out", scheduler=threads.scheduler_address)
    tiles = read_status("out")
    assert [tile.state for tile in tiles] == ["finished", "failed", "finished"] and "4 workers died" in tiles[1].reason
