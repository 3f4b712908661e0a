import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest

from stratformer.cli.main import main
from stratformer.io import read_cloud
from stratformer.survey.paths import plan_outputs
from tests.inference.scans import survey, survey_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.ckpt"
    survey_checkpoint().save(path)
    return str(path)


@pytest.fixture
def predict(model, tmp_path, monkeypatch):
    """Runs the command in a folder that holds scans/a.las, scans/b [é].laz and scans/sub/a.las."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans" / "sub").mkdir(parents=True)
    for seed, name in enumerate(["a.las", "b [é].laz", "sub/a.las"]):
        survey(60, seed, side=3).write(tmp_path / "scans" / name)
    return lambda *arguments: main(["predict", model, *arguments, "--quiet"])


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("inputs", "output", "written"),
    [
        (["scans/a.las"], "out/x.laz", ["x.laz"]),
        (["scans/a.las"], "out/x.e57", ["x.ply"]),
        (["scans/b [é].laz"], "out", ["b [é].laz"]),
        (["scans"], "out", ["a.las", "b [é].laz", "sub/a.las"]),
        (["scans/*.la?", "scans/a.las"], "out", ["a.las", "b [é].laz"]),
        (["scans/**/*.las"], "out", ["a.las", "sub/a.las"]),
        (["scans/a.las", "scans/sub/a.las"], "out", ["a.las", "sub/a.las"]),
    ],
)
def test_inputs_and_outputs(predict, tmp_path, inputs, output, written):
    assert predict(*inputs, "-o", output) == 0
    assert files(tmp_path / "out") == written
    assert all(set(read_cloud(tmp_path / "out" / name).fields["pred_label"]) <= {2, 5, 6} for name in written)


def test_an_unwritable_format_becomes_ply_without_a_clash(tmp_path):
    names = {
        tmp_path / name: tmp_path.with_name(name).relative_to(tmp_path.parent) for name in ("a.e57", "a.ply", "b.bin")
    }
    outputs = plan_outputs(names, tmp_path / "out", one_input=False)
    assert [path.name for path in outputs.values()] == ["a.e57.ply", "a.ply", "b.ply"]


def test_an_output_folder_among_the_inputs_is_not_read_again(predict, tmp_path):
    assert predict("scans", "-o", "scans/out") == predict("scans", "-o", "scans/out") == 0
    assert len(files(tmp_path / "scans" / "out")) == 3


def test_bad_inputs_are_named_and_the_rest_is_finished(predict, tmp_path, capsys):
    (tmp_path / "scans" / "a.las").write_bytes((tmp_path / "scans" / "a.las").read_bytes()[:-100])
    assert predict("scans", "missing.las", "none/*.las", "-o", "out") == 1
    assert files(tmp_path / "out") == ["b [é].laz", "sub/a.las"]
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("a.las", "truncated", "missing.las does not exist", "none/*.las matches no"))
    assert "Traceback" not in errors


def test_inputs_are_overwritten_only_when_asked(predict, tmp_path):
    before = (tmp_path / "scans" / "a.las").read_bytes()
    assert predict("scans", "-o", "scans") == 1
    assert predict("scans", "-o", "scans/sub", "scans/sub/a.las", "--overwrite-input") == 2
    assert (tmp_path / "scans" / "a.las").read_bytes() == before
    assert predict("scans", "-o", "scans", "--overwrite-input", "--skip-finished") == 0
    assert "pred_label" in read_cloud("scans/a.las").fields


def test_scans_in_the_output_folder_and_adjacent_files_are_inputs_too(predict, tmp_path, capsys):
    before = (tmp_path / "scans" / "sub" / "a.las").read_bytes()
    for inputs in (["scans"], ["scans/**/*.las"], ["scans/a.las", "--adjacent", "scans"]):
        assert predict(*inputs, "-o", "scans/sub") == 2
        assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / "scans" / "sub" / "a.las").read_bytes() == before
    for _ in range(2):
        assert predict("scans/a.las", "--adjacent", "scans", "-o", "scans/labelled.las") == 0


def test_only_finished_files_are_skipped(predict, tmp_path, capsys):
    def skipped():
        capsys.readouterr()
        assert predict("scans", "-o", "out", "--skip-finished") == 0
        return capsys.readouterr().out.count("skipped,")

    assert (skipped(), skipped()) == (0, 3)
    (tmp_path / "out" / "a.las").write_bytes((tmp_path / "out" / "a.las").read_bytes()[:-50])
    shutil.copy("scans/sub/a.las", "out/sub/a.las")
    os.utime("out/b [é].laz", (0, 0))
    assert (skipped(), skipped()) == (0, 3)


def test_a_full_disk_leaves_nothing(predict, tmp_path, monkeypatch, capsys):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert predict("scans/a.las", "-o", "out") == 1
    assert files(tmp_path / "out") == [] and "No space left" in capsys.readouterr().err


@pytest.mark.parametrize(("rank", "size"), [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")])
def test_ranks_share_the_files(predict, tmp_path, monkeypatch, rank, size):
    monkeypatch.setenv(size, "4")
    for number in range(4):
        monkeypatch.setenv(rank, str(number))
        assert predict("scans", "-o", f"out{number}") == 0
    assert [files(tmp_path / f"out{number}") for number in range(4)] == [["a.las"], ["b [é].laz"], ["sub/a.las"], []]


@pytest.mark.slow
def test_ranks_end_with_a_killed_command_and_a_second_run_finishes(predict, model, tmp_path):
    command = [sys.executable, "-u", "-m", "stratformer", "predict", model, "scans", "-o", "out", "--devices", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline().startswith(b"Rank")
        ranks = psutil.Process(process.pid).children()
        process.kill()
        try:
            process.communicate(timeout=120)  # The pipe closes when the last rank ends.
        except subprocess.TimeoutExpired:
            for rank in filter(psutil.Process.is_running, ranks):
                rank.kill()
            raise
    assert predict("scans", "-o", "out", "--skip-finished") == 0
    assert [name for name in files(tmp_path / "out") if "partial" not in name] == files(tmp_path / "scans")


def test_options_reach_the_predictor(predict, capsys):
    survey(400, side=8).write("big.las")
    options = ["--protocol", "tta", "--tile-points", "150", "--overlap", "0.2", "--workers", "2", "--scale", "10"]
    assert predict("big.las", "-o", "out.las", "--classification", "--adjacent", "scans", *options) == 0
    fields = read_cloud("out.las").fields
    np.testing.assert_array_equal(fields["classification"], fields["pred_label"])
    assert capsys.readouterr().err.startswith("warning: big.las: its points are")
