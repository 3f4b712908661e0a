"""Balls above a floor: the scans and the settings that the checkpoints in format1/ were trained with."""

from pathlib import Path

import numpy as np

from stratformer.cli.main import main

FORMAT1 = Path(__file__).with_name("format1")
SPLITS = "data.dataset.splits={train:[secret_site_0.csv,secret_site_1.csv],val:[secret_site_2.csv]}"
RUN = (
    *("logger=none", "threads=1", "loader.workers=0", "trainer.max_steps=2", SPLITS),
    *("data.voxel_size=0.15", "data.crop_points=600", "data.features=[constant,normals]", "data.classes=[floor,ball]"),
)
SIZES = [f"model.backbone.{size}" for size in ("channels=[8,8]", "depths=[1,1]", "heads=[1,1]", "bins_per_window=2")]
PANOPTIC = (
    *("model=panoptic", "data.classes=[floor,{name:ball,thing:true}]", "data.instance_field=instance"),
    *(f"model.decoder.{size}" for size in ("width=8", "heads=1", "feedforward=8", "num_queries=8")),
    *("data.augment.paste=null", "instances.min_score=0.05"),
)


def scan(seed):
    """Rows of x, y, z, label and instance."""
    rng = np.random.default_rng(seed)
    parts = [np.c_[rng.random((500, 2)) * 4, np.zeros((500, 2)), -np.ones(500)]]
    for ball in range(3):
        shell = rng.normal(size=(120, 3))
        shell *= 0.35 / np.linalg.norm(shell, axis=1, keepdims=True)
        centre = np.array([0.7 + 1.3 * ball, 0.5 + 3 * rng.random(), 0.6])
        parts.append(np.c_[shell + centre, np.ones(120), np.full(120, ball)])
    return np.concatenate(parts).round(3)


def write_scans(folder, first_seed=0):
    folder.mkdir(exist_ok=True)
    for number in range(3):
        rows = scan(first_seed + number)
        header = "x,y,z,label,instance"
        np.savetxt(folder / f"secret_site_{number}.csv", rows, "%g", ",", header=header, comments="")
    return folder


def train(root, run_dir, *overrides):
    return main(["train", *RUN, f"data.root={root}", f"run_dir={run_dir}", *overrides])
