"""What training and `inspect` do by default with data that could give a wrong result or leak, through the commands."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from stratformer.cli.main import main
from stratformer.data.demo import DemoDataset
from stratformer.data.setup import DataSetup
from stratformer.data.sources import open_dataset
from stratformer.io import PointCloud, read_cloud, write_cloud
from tests.data.helpers import field_scan, first_samples, setup_for, write_folder

FOOT = 1200 / 3937
ORIGIN = (3e5, 6e4, 0)
SMALL = [
    "data.classes=[{name:ground,codes:2},{name:tree,codes:4}]",
    *("data.voxel_size=0.5", "data.crop_points=200", "trainer.max_steps=1", "logger=none", "loader.workers=0"),
]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_folder(tmp_path / "scans", count=600, side=10)


def train(root, *overrides):
    return main(["train", f"data.root={root}", "run_dir=run", *SMALL, *overrides])


def scan(seed, **arguments):
    return field_scan(600, 10, seed, **arguments)


def test_files_in_feet_train_and_validate_like_those_in_metres(tmp_path):
    found = []
    for crs, units in (("EPSG:32118", 1), ("EPSG:2263", FOOT), ("EPSG:32118+6360", [1, 1, FOOT])):
        for seed, name in enumerate(("train/a", "val/b")):
            cloud = scan(seed, origin=ORIGIN)
            write_cloud(tmp_path / f"{name}.npz", PointCloud(cloud.xyz / units, cloud.fields, crs=crs))
        data = setup_for(tmp_path, unit="m")
        (sample,) = first_samples(data.prepare(0), 1)
        found.append(np.vstack([sample.xyz, data.preprocessing.select(data.validation().scenes[0].load(), "").xyz]))
    np.testing.assert_allclose(found[1:], found[:1] * 2, atol=1e-5, rtol=0)


def test_the_unit_is_that_of_the_training_files_unless_that_is_in_doubt(root, capsys):
    write_cloud(root / "train/a.ply", PointCloud(scan(0).xyz, scan(0).fields, crs="EPSG:2263"))
    assert train(root) == 2
    assert "b.ply has no CRS" in capsys.readouterr().err
    (root / "train/b.ply").unlink()
    data = setup_for(root)
    data.prepare(0)
    assert data.for_checkpoint()["preprocessing"].unit == pytest.approx(FOOT)


def changed(cloud, xyz=None, crs=None, **fields):
    return PointCloud(cloud.xyz if xyz is None else xyz, {**cloud.fields, **fields}, crs=crs)


def on_its_side(seed):
    cloud = field_scan(2000, 20, seed)
    return changed(cloud, cloud.xyz[:, [1, 2, 0]])


ZEROS, EARTH = np.zeros(600, np.uint8), np.array([4.2e6, 1.7e5, 4.78e6])
NONSENSE = {
    "degrees": (changed(scan(5), scan(5).xyz * [1e-5, 1e-5, 1], "EPSG:4326"), [], "EPSG:4326"),
    "undeclared degrees": (changed(scan(5), scan(5).xyz * [1e-5, 1e-5, 1]), [], "degrees"),
    "geocentric": (changed(scan(5), scan(5).xyz + EARTH, "EPSG:4978"), [], "EPSG:4978"),
    "undeclared geocentric": (changed(scan(5), scan(5).xyz + EARTH), [], "Earth-centred"),
    "y up": (on_its_side(5), [], "data.up_axis=y"),
    "black": (changed(scan(5), red=ZEROS, green=ZEROS, blue=ZEROS), ["data.features=[colour]"], "zero at every point"),
    "no values": (changed(scan(5), serial=ZEROS * np.nan), ["data.features=[field:serial]"], "missing at every point"),
    "a shuffled copy": (scan(0).select(np.random.default_rng(0).permutation(600)), [], "same points"),
    "a relabelled copy": (changed(scan(0), label=ZEROS + 2), [], "same points"),
    "a part": (scan(0).select(slice(200)), [], "same points"),
}


@pytest.mark.parametrize("kind", NONSENSE)
def test_a_scan_that_would_give_nonsense_is_refused_by_name(root, capsys, kind):
    cloud, overrides, cause = NONSENSE[kind]
    write_cloud(root / "val/bad.npz", cloud)
    assert train(root, *overrides) == 2
    message = capsys.readouterr().err
    assert "bad.npz" in message and cause in message


def test_scans_on_their_side_train_once_the_axis_is_given(root, capsys):
    for seed, name in enumerate(["train/a.ply", "train/b.ply", "val/c.ply"]):
        write_cloud(root / name, on_its_side(seed))
    assert train(root) == 2
    assert "data.up_axis=y" in capsys.readouterr().err
    assert setup_for(root, up_axis="y").prepare(0).statistics["extent"] == pytest.approx([20, 20, 5], abs=0.1)


def test_a_voxel_size_that_leaves_a_handful_of_voxels_is_refused(root, capsys):
    assert train(root, "data.voxel_size=5") == 2
    assert "data.voxel_size=5 does not suit" in capsys.readouterr().err


def test_declared_no_data_values_are_no_label_object_or_feature(tmp_path):
    import laspy

    for seed, name in enumerate(("train/a.las", "val/b.las")):
        cloud, las = scan(seed), laspy.create(point_format=6)
        columns = {"label": np.full(600, 4), "tree": np.arange(600) % 3, "gain": np.ones(600)}
        las.add_extra_dims([laspy.ExtraBytesParams(name, "u2", no_data=[999]) for name in columns])
        las.xyz = cloud.xyz
        for start, (field, values) in zip((0, 10, 20), columns.items(), strict=True):
            las[field] = np.where(np.arange(600) // 10 == start // 10, 999, values)
        (tmp_path / name).parent.mkdir()
        las.write(tmp_path / name)
    data = setup_for(tmp_path, instance_field="tree", features=["field:gain"])
    assert data.prepare(0).statistics["label_counts"] == [0, 580]
    for cloud in (read_cloud(tmp_path / name), data.validation().scenes[0].load()):
        points = data.preprocessing.select(cloud, "", data.classes)
        assert (len(points), len(set(points.instances) - {-1}), (points.instances < 0).sum()) == (590, 3, 20)


@pytest.mark.parametrize("cache_dir", [None, "cache"])
def test_validation_keeps_a_scene_whose_file_is_replaced(root, cache_dir):
    (scene,) = setup_for(root, cache_dir=cache_dir).validation().scenes
    before = read_cloud(root / "val/c.ply").xyz
    write_cloud(root / "val/c.ply", scan(9))
    np.testing.assert_array_equal(scene.load().xyz, before)


def test_a_checkpoint_names_no_file_yet_evaluate_finds_its_split(root):
    for seed, name in enumerate(("acme/secret_1", "acme/secret_2", "private_3")):
        write_cloud(root / f"{name}.ply", scan(seed + 5))
    splits = "data.dataset.splits={train:[acme/secret_*.ply],val:[private_3.ply]}"
    assert train(root, splits, "data.recode=[{files:secret_1,codes:{4:[ground,tree]}}]") == 0
    for path in Path("run/checkpoints").iterdir():
        assert not any(word in path.read_bytes() for word in (b"acme", b"secret", b"private_3"))
    assert main(["evaluate", "checkpoint=run/checkpoints/last.ckpt", f"data.root={root}", "run_dir=scores"]) == 0
    assert "private_3" in json.dumps(json.loads(Path("scores/metrics.json").read_bytes()))


def inspected(folder, *arguments):
    assert main(["inspect", str(folder), *arguments]) == 0
    return yaml.safe_load(Path(arguments[1]).read_bytes())["data"]["dataset"]["splits"]


@pytest.mark.parametrize("forgotten", [False, True])
def test_inspect_moves_no_training_scan_to_val_when_scans_are_added(root, forgotten):
    earlier = {"train": [], "val": []}
    for count in (10, 20, 30) if forgotten else (3, 10, 20):
        for seed in range(count):
            write_cloud(f"flat/{seed}.ply", field_scan(100, 5, seed))
        splits = inspected("flat", "-o", f"{count}.yaml")
        assert set(earlier["train"]) <= set(splits["train"])
        assert forgotten or set(earlier["val"]) <= set(splits["val"])
        assert 1 <= len(splits["val"]) <= 0.4 * count
        earlier = splits
        if forgotten:
            Path(f"{count}.yaml").unlink()


def test_inspect_names_the_tiles_that_share_a_strip(root, capsys):
    cloud = field_scan(4000, 40, origin=ORIGIN)
    x = cloud.xyz[:, 0] - ORIGIN[0]
    for name, rows in (("train/west", x <= 20), ("val/east", (x >= 15) & (x <= 30)), ("test/far", x >= 30)):
        write_cloud(f"tiles/{name}.laz", cloud.select(rows))
    inspected("tiles", "-o", "tiles.yaml")
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "flatters" in line)
    assert all(text in line for text in ("train/west.laz", "val/east.laz", "x 300015.0"))


def test_a_lone_scan_is_validated_on_a_strip_that_is_not_trained_on(root):
    write_cloud("one/a.ply", scan(0))
    inspected("one", "-o", "one.yaml")
    dataset = yaml.safe_load(Path("one.yaml").read_bytes())["data"]["dataset"]
    data = setup_for("one", dataset=dataset)
    trained, held_out = sum(data.prepare(0).statistics["label_counts"]), len(data.validation().scenes[0].load())
    assert (trained + held_out, held_out) == (600, pytest.approx(120, abs=3))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_the_demo_rooms_replace_no_file(root, monkeypatch):
    (root / "val/room_01.ply").write_text("mine")
    monkeypatch.setattr(sys, "argv", ["demo", str(root)])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module(DemoDataset.__module__, run_name="__main__")
    assert [path.read_text() for path in root.rglob("room*")] == ["mine"]


@pytest.mark.parametrize("first", ["[x, x]", "&self [*self]"])
def test_yaml_that_expands_without_end_is_refused(root, capsys, first):
    lines = [f"a0: &a0 [{first}]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 7))]
    Path("classes.yaml").write_text("\n".join(lines))
    assert main(["inspect", str(root), "--classes", "classes.yaml"]) == 2
    assert "classes.yaml expands to more than" in capsys.readouterr().err


def test_a_loop_of_links_is_one_bad_input_and_a_link_upward_adds_none(root, capsys):
    (root / "train/loop").symlink_to("loop")
    (root / "train/up").symlink_to("../..")
    write_cloud("outside.ply", scan(9))
    assert main(["inspect", str(root), "-o", "a.yaml"]) == 1
    report = capsys.readouterr().out
    assert "3 files" in report and "train/loop" in report


def test_the_cache_command_removes_only_copies_that_match_no_scan(root, capsys):
    setup_for(root, cache_dir="cache").prepare(0)
    Path("cache/v1/mine/notes").mkdir(parents=True)
    (root / "train/a.ply").unlink()
    write_cloud(root / "val/c.ply", scan(9))
    assert main(["cache", "cache"]) == 0
    assert "2 stale" in capsys.readouterr().out
    assert main(["cache", "cache", "--remove"]) == 0
    assert sorted(path.parent.name[:1] for path in Path("cache/v1").glob("*/*")) == ["b", "m"]


@pytest.mark.parametrize("reads_differently", [False, True])
def test_prepared_data_of_the_first_release_is_used_while_it_is_right(tmp_path, reads_differently):
    shutil.copytree(Path(__file__).with_name("prepared_v1"), tmp_path, dirs_exist_ok=True)
    (points,) = tmp_path.rglob("points.bin")
    points.with_name("untouched").touch()
    if reads_differently:
        survey = points.with_name("survey.json")
        survey.write_text(survey.read_text().replace('"colour": [0', '"colour": [1'))
    config = {"dataset": {"kind": "demo", "train_rooms": 1, "held_out_rooms": 1, "density": 15}, "voxel_size": 0.2}
    config |= {"features": ["colour"], "instance_field": "instance", "crop_points": 500, "batch_points": 500}
    opened, fresh = (DataSetup(config | {"cache_dir": folder}) for folder in (str(tmp_path), None))
    np.testing.assert_array_equal(*(first_samples(data.prepare(0))[0].features for data in (opened, fresh)))
    assert opened.trained_on == fresh.trained_on
    assert list(tmp_path.rglob("points.bin")) == [points]
    assert points.with_name("untouched").exists() != reads_differently


def test_yaml_with_an_impossible_date_is_refused_by_name(root, capsys):
    Path("classes.yaml").write_text("2024-31-12: [2]")
    assert main(["inspect", str(root), "--classes", "classes.yaml"]) == 2
    assert "classes.yaml is not valid YAML" in capsys.readouterr().err


def test_a_lone_scan_is_evaluated_on_its_strip_and_never_whole(root, capsys):
    write_cloud("one/a.ply", scan(0))
    assert train("one", "data.dataset.splits={train:[a.ply]}", "data.dataset.val_strip=0.2") == 0
    command = ["evaluate", "checkpoint=run/checkpoints/last.ckpt", "data.root=one"]
    assert main([*command, "run_dir=scores"]) == 0
    scored = json.loads(Path("scores/metrics.json").read_bytes())["details"]["scenes"]
    assert scored["a"]["points"] == pytest.approx(120, abs=3)
    assert main([*command, "split=all"]) == 2 and "was trained on 1 of the 1 scenes" in capsys.readouterr().err


def test_the_pattern_of_a_further_split_is_stored_as_its_files(root):
    write_cloud(root / "secret_1.ply", scan(9))
    data = setup_for(root, dataset={"splits": {"later": ["secret_*.ply"]}})
    data.prepare(0)
    stored = data.for_checkpoint()["dataset"]
    assert "secret" not in str(stored) and open_dataset(stored, root).scenes("later")[0].name == "secret_1"
