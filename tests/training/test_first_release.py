"""What the first release wrote: a panoptic run of six steps that SIGTERM stopped after three."""

import csv
import shutil
from pathlib import Path

import pytest
import yaml

from stratformer.training import train
from stratformer.training.config.command import compose
from tests.training.runs import load

STORED = Path(__file__).parent / "fixtures" / "interrupted"
LOSSES = [26.573093, 24.101795, 23.383595, 22.518024, 22.436058, 22.862610]  # of its unbroken run
COMMAND = """experiment=demo logger=csv threads=1 loader.workers=0 trainer.log_every_n_steps=1 trainer.max_steps=6
    validation.every_steps=2 data.dataset.train_rooms=2 data.dataset.held_out_rooms=1 data.dataset.density=100
    data.voxel_size=0.2 data.crop_points=400 model.backbone.channels=[8,8] model.backbone.depths=[1,1]
    model.backbone.heads=[1,1] model.backbone.bins_per_window=2 model.decoder.width=8 model.decoder.heads=1
    model.decoder.feedforward=8 model.decoder.num_queries=16"""


def losses(folder):
    with next(folder.glob("csv/*/metrics.csv")).open() as file:
        return [float(row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]]


def test_its_config_starts_a_run_with_the_same_losses(tmp_path):
    train([f"experiment={STORED}/config.yaml", f"run_dir={tmp_path}"])
    assert losses(tmp_path) == pytest.approx(LOSSES, rel=1e-4)


@pytest.mark.parametrize("command", [COMMAND.split(), [f"experiment={STORED}/config.yaml"]], ids=["command", "config"])
def test_its_interrupted_run_goes_on(tmp_path, command):
    folder = shutil.copytree(STORED, tmp_path / "run")
    scores = train([*command, f"run_dir={folder}", "resume=true"])
    assert losses(folder) == pytest.approx(LOSSES[3:], rel=1e-4)
    assert load(folder)["global_step"] == 6 and 0 < scores["miou"] < 1
    assert train([*command, f"run_dir={folder}", "resume=true"]) == scores


def test_the_default_of_its_config_sends_no_points_to_wandb(tmp_path):
    config = yaml.safe_load((STORED / "config.yaml").read_text())
    config["logger"] = {"wandb": {"project": "stratformer", "panel_scenes": 2}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    chosen = compose("train", [f"experiment={tmp_path}/config.yaml"])["logger"]["wandb"]
    assert chosen == {"project": None, "panel_scenes": None}
