import errno
import os
import subprocess
import sys

import numpy as np
import pytest

from stratformer.io import read_cloud
from stratformer.survey.paths import plan_outputs
from tests.inference.scans import survey
from tests.survey.folders import files

NAMES = ("a.e57", "a.ply", "b.bin", "c.copc.laz", "d.copc.laz", "d.laz")


@pytest.mark.parametrize(
    ("inputs", "output", "written"),
    [
        (["scans/a.las"], "out/x.laz", ["x.laz"]),
        (["scans/a.las"], "out/x.e57", ["x.ply"]),
        (["scans/a.las"], "out/x.copc.laz", ["x.laz"]),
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
    names = {tmp_path / name: tmp_path.with_name(name).relative_to(tmp_path.parent) for name in NAMES}
    outputs = plan_outputs(names, tmp_path / "out", one_input=False)
    assert [path.name for path in outputs.values()] == ["a.e57.ply", "a.ply", "b.ply", "c.laz", "d_copc.laz", "d.laz"]


def test_an_output_folder_among_the_inputs_is_not_read_again(predict, tmp_path):
    assert predict("scans", "-o", "scans/out") == predict("scans", "-o", "scans/out", "--overwrite") == 0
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
        assert predict(*inputs, "-o", "scans/sub", "--overwrite") == 2
        assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / "scans" / "sub" / "a.las").read_bytes() == before
    for _ in range(2):
        assert predict("scans/a.las", "--adjacent", "scans", "-o", "scans/labelled.las", "--overwrite") == 0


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


def test_a_late_rank_does_not_mind_the_outputs_of_the_others(predict, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert predict("scans", "-o", "out") == 0
    assert files(tmp_path / "out") == files(tmp_path / "scans")


def test_options_reach_the_predictor(predict, capsys):
    survey(400, side=8).write("big.las")
    options = ["--protocol", "tta", "--tile-points", "150", "--overlap", "0.2", "--workers", "2", "--scale", "10"]
    assert predict("big.las", "-o", "out.las", "--classification", "--adjacent", "scans", *options) == 0
    fields = read_cloud("out.las").fields
    assert ((fields["classification"] == 6) == (fields["pred_label"] == 6)).all()
    assert capsys.readouterr().err.startswith("warning: big.las: its points are")


@pytest.mark.parametrize("name", ["loop.laz", "loop"])
def test_a_loop_of_links_is_one_bad_input(predict, tmp_path, capsys, name):
    (tmp_path / "scans" / name).symlink_to(name)
    (tmp_path / "scans" / "sub" / "up").symlink_to("..")
    assert predict("scans", "-o", "out") == 1
    assert files(tmp_path / "out") == ["a.las", "b [é].laz", "sub/a.las"]
    errors = capsys.readouterr().err
    assert name in errors and "symbolic links" in errors and "Traceback" not in errors


def test_up_takes_a_signed_axis(predict):
    las = survey(300, side=7)
    las.write("upright.las")
    las.Y, las.Z = -np.array(las.Z), np.array(las.Y)
    las.write("turned.las")
    assert predict("upright.las", "-o", "a.las") == predict("turned.las", "-o", "b.las", "--up", "-y") == 0
    np.testing.assert_array_equal(read_cloud("a.las").fields["pred_score"], read_cloud("b.las").fields["pred_score"])
    np.testing.assert_array_equal(read_cloud("b.las").xyz, las.xyz)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--only-unclassified", "needs --classification"),
        ("--classification --only-unclassified --replace-ignored", "contradict"),
        ("--min-score 0.5", "finds no objects"),
        ("--devices 0", "1 or more"),
        ("--up w", "must be x, y, z"),
    ],
)
def test_options_that_cannot_work_are_refused(predict, tmp_path, capsys, options, message):
    assert predict("scans", "-o", "out", *options.split()) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_predicting_loads_no_library_of_training_or_clusters(predict, model):
    program = (
        "import sys; from stratformer.cli.main import main; assert main(sys.argv[1:]) == 0; "
        "unwanted = {'lightning', 'hydra', 'wandb', 'torchmetrics', 'dask', 'rasterio', 'torch._dynamo'}; "
        "assert not unwanted & set(sys.modules), unwanted & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, "predict", model, "scans", "-o", "out"], check=True)
