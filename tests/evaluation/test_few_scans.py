"""Runs docs/few-scans.md on generated scenes."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from stratformer.cli.main import main
from stratformer.io import PointCloud, write_cloud

PAGE = Path(__file__).resolve().parents[2] / "docs" / "few-scans.md"
SHORT = [
    *("trainer.max_steps=1", "data.crop_points=300", "data.batch_points=600", "data.augment.paste=null"),
    *("model.backbone.channels=[16,16]", "model.backbone.depths=[1,1]", "model.backbone.heads=[1,1]"),
    *(
        "model.decoder.num_queries=4",
        "evaluation.min_instance_points=5",
        "logger=none",
        "loader.workers=0",
        "threads=1",
    ),
]


def tabletop(seed):
    """Two lids above a table, seen from a camera that looks along z."""
    rng = np.random.default_rng(seed)
    instance = np.repeat([-1, 0, 1], [300, 50, 50])
    on_lid = (instance >= 0)[:, None]
    xy = rng.uniform(0, 0.25, (400, 2))
    xy = np.where(on_lid, xy / 4 + 0.15 * instance[:, None], xy)
    fields = {"rgb": rng.random((3, 3))[instance], "semantic": 1 * on_lid[:, 0], "instance": instance}
    return PointCloud(np.hstack([xy, 1 - 0.05 * on_lid]), fields)


@pytest.mark.slow
def test_the_walk_through(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(["train"] * 3 + ["val"] * 2):
        write_cloud(f"mosd/{split}/{seed}.ply", tabletop(seed))
    for line in re.findall(r"^\$ stratformer (.*)", PAGE.read_text(encoding="utf-8"), re.MULTILINE):
        words = [word for word in shlex.split(line) if not word.startswith("trainer.max_steps")]
        assert main([*words, *SHORT * (words[0] == "train")]) == 0, line

    assert list(json.loads(Path("runs/pooled/metrics.json").read_text())["scenes"]) == ["0", "1", "2"]
    with open("runs/compared/comparison.csv", encoding="utf-8") as file:
        assert [row["group"] for row in csv.DictReader(file)] == ["0", "0", "1", "1"]
    assert list(json.loads(Path("runs/against_parent/1/metrics.json").read_text())["iou"]) == ["table", "object"]
    assert "too few scenes to tell" in capsys.readouterr().out and Path("labelled/3.ply").exists()
