import hashlib
import json
import sys
import zipfile

import numpy as np
import pytest
import torch

from stratformer import PointCloud, Predictor
from stratformer.checkpoint.format import Checkpoint
from stratformer.cli.main import main
from tests.checkpoint.scans import FORMAT1, PANOPTIC, SIZES, scan, train, write_scans


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A folder with a run `parent`, its export, and a run `child` that was tuned from that on other scans."""
    folder = tmp_path_factory.mktemp("secret_folder")
    assert train(write_scans(folder / "first"), folder / "parent", *SIZES, *PANOPTIC) == 0
    assert main(["export", str(folder / "parent/checkpoints/last.ckpt"), "-o", str(folder / "small.ckpt")]) == 0
    start = f"init_from={folder / 'small.ckpt'}"
    assert train(write_scans(folder / "second", 10), folder / "child", *SIZES, *PANOPTIC, start) == 0
    return folder


def info(path, capsys, *flags):
    capsys.readouterr()
    assert main(["info", str(path), *flags]) == 0
    return capsys.readouterr().out


def text_of(path):
    with zipfile.ZipFile(path) as archive:
        return b"".join(archive.read(name) + name.encode() for name in archive.namelist())


def test_info_says_what_a_model_needs_and_where_it_comes_from(family, capsys):
    path, parent = family / "child/checkpoints/last.ckpt", hashlib.sha256((family / "small.ckpt").read_bytes())
    facts = json.loads(info(path, capsys, "--json"))
    assert (facts["classes"], facts["things"], facts["fields"]) == (["floor", "ball"], ["ball"], [])
    assert facts["voxel_size"] == 0.15 and facts["training_seconds"] > 0 and 0 <= facts["scores"]["pq"] <= 1
    assert facts["lineage"] == [{"name": "small.ckpt", "sha256": parent.hexdigest()}]
    text = info(path, capsys)
    assert f"small.ckpt ({parent.hexdigest()})" in text and "ball (1, objects)" in text and "secret" not in text


def test_a_checkpoint_knows_the_scans_of_its_ancestors(family):
    parent, child = (Checkpoint.load(family / run / "checkpoints/last.ckpt") for run in ("parent", "child"))
    assert len(parent.trained_on) == 2 and len(child.trained_on) == 4 and set(parent.trained_on) < set(child.trained_on)


@pytest.mark.parametrize("file", ["child/checkpoints/last.ckpt", "child/checkpoints/best.ckpt", "small.ckpt"])
def test_a_checkpoint_names_no_file_or_folder(family, file):
    assert b"secret" not in text_of(family / file)


def test_an_export_is_small_and_gives_the_same_labels(tmp_path, capsys):
    old, new, cloud = FORMAT1 / "panoptic.ckpt", tmp_path / "new.ckpt", PointCloud(scan(5)[:, :3], {})
    assert main(["export", str(old), "-o", str(new)]) == 0
    assert new.stat().st_size < 0.4 * old.stat().st_size and list(torch.load(new)) == ["stratformer"]
    assert b"secret" in text_of(old) and b"secret" not in text_of(new)
    before, after = (Predictor(path).predict(cloud) for path in (old, new))
    assert np.array_equal(before.label, after.label) and np.array_equal(before.instance, after.instance)
    assert "not recorded" in info(old, capsys)


def test_an_export_stores_settings_and_drops_the_scores_that_they_outdate(family, tmp_path):
    command = ["export", str(family / "small.ckpt"), "-o", str(tmp_path / "a.ckpt")]
    assert main([*command, "--min-score", "1", "--duplicate-iou", "none", "--min-object-voxels", "3"]) == 0
    stored = Checkpoint.load(tmp_path / "a.ckpt")
    assert stored.instances.items() >= {"min_score": 1, "duplicate_iou": None, "min_object_voxels": 3}.items()
    assert not stored.scores and Checkpoint.load(family / "small.ckpt").scores
    assert (Predictor(tmp_path / "a.ckpt").predict(PointCloud(scan(5)[:, :3], {})).instance == -1).all()


@pytest.mark.parametrize(
    ("kind", "output", "flags", "message"),
    [
        ("semantic", "taken", [], "--overwrite"),
        ("semantic", "in.ckpt", ["--overwrite"], "the checkpoint itself"),
        ("semantic", "new", ["--min-score", "0.5"], "finds no objects"),
        ("panoptic", "new", ["--min-score", "50"], "min_score"),
    ],
)
def test_export_refuses_and_changes_nothing(tmp_path, capsys, kind, output, flags, message):
    files = {tmp_path / "in.ckpt": (FORMAT1 / f"{kind}.ckpt").read_bytes(), tmp_path / "taken": b"mine"}
    for path, content in files.items():
        path.write_bytes(content)
    assert main(["export", str(tmp_path / "in.ckpt"), "-o", str(tmp_path / output), *flags]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_an_export_hides_the_patterns_of_a_first_release_checkpoint(tmp_path):
    content = torch.load(FORMAT1 / "semantic.ckpt", weights_only=True)
    content["stratformer"]["dataset"]["splits"] = {"train": ["secret_*.csv"], "val": "val/*.csv"}
    torch.save(content, tmp_path / "old.ckpt")
    assert main(["export", str(tmp_path / "old.ckpt"), "-o", str(tmp_path / "new.ckpt")]) == 0
    assert b"secret" not in text_of(tmp_path / "new.ckpt") and b"/*.csv" in text_of(tmp_path / "new.ckpt")


def test_export_and_info_find_an_allowed_class_in_the_working_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "beside_me.py").write_text("from stratformer.data.features.geometric import Constant")
    content = torch.load(FORMAT1 / "semantic.ckpt", weights_only=True)
    content["stratformer"]["preprocessing"]["features"][0] = {"_target_": "beside_me.Constant"}
    torch.save(content, tmp_path / "old.ckpt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    assert main(["export", "old.ckpt", "-o", "new.ckpt", "--allow-import"]) == 0
    assert "x, y, z" in info("new.ckpt", capsys, "--allow-import")


def test_a_full_disk_ends_an_export_with_a_message_and_no_file(tmp_path, capsys):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        status = main(["export", "airborne", "-o", str(tmp_path / "new.ckpt")])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "Cannot write" in capsys.readouterr().err and not list(tmp_path.iterdir())
