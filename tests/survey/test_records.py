"""Nothing of the user's is replaced unasked, and only what is up to date counts as finished."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from stratformer.cli.main import main
from stratformer.inference.engine import Engine
from stratformer.io import read_cloud, write_cloud
from tests.inference.scans import survey, survey_checkpoint
from tests.survey.folders import files, same_labels, write_tile


@pytest.fixture
def redone(predict, capsys):
    def run(*options, inputs="scans", **keywords):
        capsys.readouterr()
        assert predict(inputs, "-o", "out", "--skip-finished", *options, **keywords) == 0
        return sorted(line.partition(" -> ")[0] for line in capsys.readouterr().out.splitlines() if " -> " in line)

    return run


@pytest.fixture
def states(capsys):
    def run(folder="out"):
        capsys.readouterr()
        status = main(["status", folder, "--json"])
        listed = json.loads(capsys.readouterr().out)["files"]
        assert status == any(file["state"] != "finished" for file in listed)
        return {Path(file["output"]).relative_to(folder).as_posix(): file["state"] for file in listed}

    return run


@pytest.fixture
def meanwhile(monkeypatch):
    """Does something once, after the input has been read and before its copy is written."""

    def arrange(action):
        run = Engine.run

        def run_after_action(*arguments, **keywords):
            monkeypatch.setattr(Engine, "run", run)
            action()
            return run(*arguments, **keywords)

        monkeypatch.setattr(Engine, "run", run_after_action)

    return arrange


def test_an_existing_output_stops_the_call_before_any_work(predict, tmp_path, capsys):
    write_tile(raw := tmp_path / "out" / "sub" / "a.las", 0)
    raw.chmod(0o600)
    before = raw.read_bytes()
    assert predict("scans", "-o", "out") == predict("scans/a.las", "-o", str(raw), "--overwrite-input") == 2
    assert "--overwrite" in capsys.readouterr().err
    assert os.listdir("out") == ["sub"] and raw.read_bytes() == before
    assert predict("scans", "-o", "out", "--overwrite") == 0
    assert "pred_label" in read_cloud(raw).fields and raw.stat().st_mode & 0o777 == 0o600
    assert predict("scans", "-o", "out") == 2


def test_an_unwritable_folder_is_named_before_the_model_is_loaded(predict, capsys):
    assert predict("scans", "-o", "scans/a.las/out", model="absent.ckpt") == 2
    assert "scans/a.las/out cannot be written" in capsys.readouterr().err


def test_finished_means_the_same_input_model_and_options(redone, tmp_path):
    assert (len(redone()), redone("--tile-points", "500")) == (3, [])
    times = os.stat("scans/a.las")
    survey(60, 9, side=3).write("scans/a.las")
    os.utime("scans/a.las", ns=(times.st_atime_ns, times.st_mtime_ns))
    os.utime("scans/sub/a.las")
    assert "scans/a.las" in redone() and redone() == []
    assert (len(redone("--classification")), redone("--classification"), len(redone())) == (3, [], 3)
    survey_checkpoint(seed=1).save("other.ckpt")
    os.utime("other.ckpt", (0, 0))
    assert len(redone(model="other.ckpt")) == 3
    os.remove("out/a.las")
    assert redone(model="other.ckpt") == ["scans/a.las"]


def test_a_survey_stays_finished_when_it_is_copied_elsewhere(redone, states, tmp_path, monkeypatch):
    redone()
    assert not any(str(tmp_path) in path.read_text() for path in Path("out").rglob("*.json"))
    for folder in ("scans", "out"):
        shutil.copytree(folder, Path("moved", folder), copy_function=shutil.copy)
    monkeypatch.chdir("moved")
    assert set(states().values()) == {"finished"} and redone() == []


def test_corrected_and_foreign_outputs_are_left_alone(predict, states, capsys):
    write_tile(Path("out/a.las"), 0)
    assert predict("scans", "-o", "out", "--skip-finished") == 1
    corrected = read_cloud("out/sub/a.las")
    corrected.fields["pred_label"][0] = 9
    write_cloud("out/sub/a.las", corrected)
    before = [Path("out", name).read_bytes() for name in ("a.las", "sub/a.las")]
    assert predict("scans", "-o", "out", "--skip-finished", "--classification") == 1
    assert "has been changed" in capsys.readouterr().err
    assert [Path("out", name).read_bytes() for name in ("a.las", "sub/a.las")] == before
    assert states() == {"a.las": "stale", "b [é].laz": "finished", "sub/a.las": "stale"}


def test_a_scan_labelled_in_place_is_finished_and_is_no_output_to_redo(predict, states, capsys):
    for column in range(2):
        write_tile(Path(f"tiles/{column}.laz"), column)
    assert predict("tiles", "-o", "copies") == 0
    for skipped in (0, 2):
        assert predict("tiles", "-o", "tiles", "--overwrite-input", "--skip-finished") == 0
        assert capsys.readouterr().out.count("skipped,") == skipped
    assert set(states("tiles").values()) == {"finished"} and same_labels("tiles/1.laz", "copies/1.laz")
    write_tile(Path("other/0.laz"), 5)
    assert predict("other", "-o", "tiles", "--skip-finished") == 1
    assert same_labels("tiles/0.laz", "copies/0.laz")


def test_status_and_added_tiles(predict, redone, states, capsys):
    for column in (0, 1, 2):
        write_tile(Path(f"tiles/{column}.laz"), column)
    Path("tiles/bad.laz").write_bytes(b"junk")
    assert predict("tiles", "-o", "out") == 1
    write_tile(Path("tiles/3.laz"), 3)
    finished = {f"{column}.laz": "finished" for column in range(3)}
    assert states() == {**finished, "3.laz": "missing", "bad.laz": "failed"}
    assert main(["status", "out"]) == 1 and "Cannot read tiles/bad.laz" in capsys.readouterr().out
    os.remove("tiles/bad.laz")
    assert redone(inputs="tiles") == ["tiles/2.laz", "tiles/3.laz"]
    assert states() == {**finished, "3.laz": "finished"}
    write_tile(Path("tiles/0.laz"), 0, seed=7)
    assert states() == {"0.laz": "stale", "1.laz": "stale", "2.laz": "finished", "3.laz": "finished"}
    assert redone(inputs="tiles") == ["tiles/0.laz", "tiles/1.laz"]
    shutil.rmtree("tiles")
    assert set(states().values()) == {"finished"}
    assert main(["status", "scans"]) == 2


def test_records_that_are_damaged_or_newer(predict, redone, capsys):
    redone()
    for text, message in [("{", "no record"), ('{"version": 99}', "Upgrade")]:
        Path("out/.stratformer/a.las.json").write_text(text)
        assert predict("scans", "-o", "out", "--skip-finished") != 0
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.ply", "a.laz", "a.csv"])
@pytest.mark.parametrize("output", ["out", "d"])
def test_an_input_that_is_replaced_meanwhile_gets_no_stale_labels(predict, meanwhile, capsys, name, output):
    cloud = read_cloud("scans/a.las")
    write_cloud(f"d/{name}", cloud)
    meanwhile(lambda: write_cloud(f"d/{name}", cloud.select(slice(None, None, -1))))
    assert predict("d", "-o", output, "--overwrite-input") == 1
    assert name in capsys.readouterr().err and files(Path("out")) == [] and files(Path("d")) == [name]
    assert "pred_label" not in read_cloud(f"d/{name}").fields


def test_two_runs_in_place_leave_a_whole_file(predict, meanwhile):
    write_cloud("d/a.ply", cloud := read_cloud("scans/a.las"))
    meanwhile(lambda: predict("d", "-o", "d", "--overwrite-input"))
    predict("d", "-o", "d", "--overwrite-input")
    written = read_cloud("d/a.ply")
    assert (written.xyz == cloud.xyz).all() and set(written.fields["pred_label"]) <= {2, 5, 6}


def test_two_runs_share_an_output_folder(predict, meanwhile, states):
    meanwhile(lambda: predict("scans", "-o", "out"))
    assert predict("scans", "-o", "out") == 0
    assert set(states().values()) == {"finished"} and files(Path("out")) == files(Path("scans"))


def test_a_file_that_appears_meanwhile_is_kept(predict, meanwhile):
    meanwhile(lambda: Path("a.las").write_text("mine"))
    assert predict("scans/a.las", "-o", "a.las") == 1
    assert Path("a.las").read_text() == "mine"


def test_a_run_that_dies_just_after_replacing_an_output_goes_on(predict, redone, states, monkeypatch):
    def replace_and_die(old, new, replace=os.replace):
        replace(old, new)
        if Path(new).suffix == ".laz":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_die)
        assert predict("scans", "-o", "out") == 130
    assert states() == {"a.las": "finished", "b [é].laz": "stale", "sub/a.las": "missing"}
    assert redone() == ["scans/b [é].laz", "scans/sub/a.las"]


def test_ctrl_c_inside_the_laz_writer_stops_the_batch(predict, monkeypatch, capsys):
    class Interrupted:
        """lazrs catches what a stream raises."""

        def __init__(self, stream):
            self._stream = stream

        def write(self, data):
            if self._stream.tell() > 1000:
                signal.raise_signal(signal.SIGINT)
            return self._stream.write(data)

        def __getattr__(self, name):
            return getattr(self._stream, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self._stream.close()

    def open_file(path, mode="r", *rest, open_path=Path.open, **keywords):
        stream = open_path(path, mode, *rest, **keywords)
        return Interrupted(stream) if ".laz." in path.name and mode == "wb" else stream

    for column in range(2):
        write_tile(Path(f"tiles/{column}.laz"), column, count=3000)
    monkeypatch.setattr(Path, "open", open_file)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores the signal.
    try:
        assert predict("tiles", "-o", "out") == 130
    finally:
        signal.signal(signal.SIGINT, previous)
    assert files(Path("out")) == [] and "disk" not in capsys.readouterr().err
