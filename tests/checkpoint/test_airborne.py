"""What the shipped model promises."""

import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
import torch
from scipy.interpolate import griddata

from stratformer import Predictor
from stratformer.checkpoint.shipped import locate_checkpoint
from stratformer.cli.main import main
from stratformer.data.features.terrain import Terrain
from stratformer.data.features.terrain.feature import SHIPPED_WEIGHTS
from stratformer.errors import InputError


@pytest.fixture(scope="module")
def model():
    return Predictor("airborne")


def site(side, building, density, slope=0.0):
    """A flat-roofed building in the middle of open ground, and the true codes."""
    rng = np.random.default_rng(0)
    xy = rng.random((int(side**2 * density), 2)) * side
    is_roof = (np.abs(xy - side / 2) < building / 2).all(axis=1)
    z = np.where(is_roof, 8 + slope * side / 2, slope * xy[:, 0]) + rng.normal(0, 0.02, len(xy))
    return np.column_stack([xy, z]).round(2), np.where(is_roof, 6, 2)


def test_the_weights_are_small_and_the_terrain_feature_has_the_same(model):
    assert locate_checkpoint("airborne").stat().st_size + SHIPPED_WEIGHTS.stat().st_size < 10e6
    torch.testing.assert_close(model.checkpoint.preprocessing.parts[0].state_dict(), Terrain().state_dict())


@pytest.mark.parametrize("density", [0.3, 4])
def test_a_hall_of_120_metres_is_a_building(model, density):
    xyz, truth = site(180, 120, density)
    labels = model.predict(xyz).label
    assert (labels[truth == 6] == 6).mean() > 0.95
    assert (labels[truth == 2] == 2).mean() > 0.98


@pytest.mark.parametrize(("slope", "cliff"), [(0, 0), (0.05, 0), (0.02, 6)])
def test_a_wide_bare_field_is_no_roof(model, slope, cliff):
    xyz, _ = site(200, 0, 1, slope)
    xyz[xyz[:, 1] > 50, 2] += cliff
    assert (model.predict(xyz).label == 2).mean() > 0.98


@pytest.mark.parametrize("slope", [0.2, 0.3, 0.4])
def test_a_smooth_slope_is_no_pitched_roof(model, slope):
    assert (model.predict(site(60, 0, 20, slope)[0]).label == 2).mean() > 0.99


@pytest.mark.parametrize(("density", "deepest"), [(1, 120), (20, 15)])
def test_low_outliers_are_noise_and_leave_the_ground_alone(model, density, deepest):
    xyz, truth = site(200 / density**0.4, 15, density, slope=0.2)
    rng = np.random.default_rng(1)
    is_low = (rng.random(len(xyz)) < 0.02) & (truth == 2)
    xyz[is_low, 2] -= rng.uniform(1, deepest, is_low.sum())
    labels = model.predict(xyz).label
    assert (labels[is_low] == 7).mean() > 0.95
    assert (labels[~is_low & (truth == 2)] == 2).mean() > 0.99


def test_units_origin_and_row_order_do_not_matter(model):
    xyz, truth = site(50, 15, 10, slope=0.1)
    rng = np.random.default_rng(1)
    in_thicket = (xyz[:, 0] < 15) & (rng.random(len(xyz)) < 0.6)  # where the model is least sure
    xyz[in_thicket, 2] += rng.exponential(1, in_thicket.sum()).round(2)
    labels, order = model.predict(xyz).label, rng.permutation(len(truth))
    assert (model.predict(xyz[order]).label == labels[order]).mean() > 0.99
    assert (model.predict(xyz + np.array([1e6 + 0.37, -1e6, 800])).label == labels).mean() > 0.99
    assert (Predictor("airborne", scale=0.3048).predict((xyz / 0.3048).round(2)).label == labels).mean() > 0.99


@pytest.mark.parametrize(("name", "field", "code"), [("wide_roof", "classification", 6), ("low_points", "truth", 7)])
def test_the_cases_that_the_lidar_model_got_wrong(shared, tmp_path, name, field, code):
    source, output = shared / f"cases/{name}.laz", tmp_path / "labelled.laz"
    assert main(["predict", "airborne", str(source), "-o", str(output), "--classification"]) == 0
    scan, labels = laspy.read(source), np.asarray(laspy.read(output).classification)
    truth, xyz = np.asarray(scan[field]), scan.xyz
    ground = griddata(xyz[truth == 2, :2], xyz[truth == 2, 2], xyz[:, :2], method="nearest")
    meant = (truth == code) & ((code != 7) | (xyz[:, 2] < ground))  # Some lowered points are still inside a crown.
    assert (labels[meant] == code).mean() > 0.95
    assert (labels[truth == 2] == 2).mean() > 0.97


@pytest.mark.slow
def test_the_recipe_rebuilds_a_model(shared, tmp_path):
    script = Path(__file__).parents[2] / "scripts/airborne/rebuild.py"
    command = [sys.executable, script, shared / "data", tmp_path, "--terrain-steps", "1", "--scenes", "1"]
    subprocess.run([*command, "trainer.max_steps=1"], check=True)
    assert Predictor(tmp_path / "airborne.ckpt").classes == Predictor("airborne").classes


def test_a_scan_in_millimetres_is_refused_but_strays_around_a_site_are_not(model):
    xyz = site(40, 10, 2)[0]
    with pytest.raises(InputError, match=r"too sparse.*--scale"):
        model.predict(xyz * 1000)
    strays = np.array([[-300, -300, 0], [300, 300, 0]])
    assert (model.predict(np.concatenate([xyz, strays])).label >= 0).all()
