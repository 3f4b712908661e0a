import numpy as np
import pytest
import yaml

from stratformer.cli.main import main
from stratformer.data.inspection.labels import parse_classes
from stratformer.data.sources import open_dataset
from stratformer.errors import InputError
from stratformer.io import PointCloud, write_cloud
from stratformer.training.config.command import compose


def yard(seed, count=3000):
    """Ground (code 2) with two boxes (code 6) on it, and a few points of code 9."""
    rng = np.random.default_rng(seed)
    xyz = rng.random((count, 3)) * [10, 10, 0.01]
    instance = np.where(abs(xyz[:, 1] - 5) < 1.5, np.select([xyz[:, 0] < 2, xyz[:, 0] > 8], [0, 1], -1), -1)
    xyz[:, 2] += 1.0 * (instance >= 0)
    codes = np.where(instance >= 0, 6, 2)
    codes[:3] = 9
    return xyz, codes, instance


def survey(folder, unit=1.0, names=("a", "b", "c")):
    for seed, name in enumerate(names):
        xyz, codes, _ = yard(seed)
        fields = {"classification": codes, "return_number": codes * 0 + 1, "number_of_returns": codes % 3 + 1}
        write_cloud(folder / f"{name}.laz", PointCloud((xyz + np.array([6e5, 6e6, 0])) / unit, fields))
    return folder


def objects(folder, move, none=-1):
    for seed in range(2):
        xyz, codes, instance = yard(seed)
        fields = {"scalar_Label": codes.astype(np.float32), "instance": np.where(instance < 0, none, instance + 1)}
        write_cloud(folder / f"{seed}.ply", PointCloud(move(xyz), fields))
    return folder


def inspect(folder, *arguments, status=0):
    output = folder.parent / f"{folder.name}.yaml"
    assert main(["inspect", str(folder), "-o", str(output), *arguments]) == status
    return yaml.safe_load(output.read_text("utf-8")) if output.exists() else None


def train(experiment, run_dir):
    small = ["trainer.max_steps=2", "data.crop_points=500", "logger=none", "loader.workers=0"]
    assert main(["train", f"experiment={experiment}", f"run_dir={run_dir}", *small]) == 0
    return yaml.safe_load((run_dir / "metrics.json").read_text("utf-8"))


def test_a_folder_without_a_split_becomes_an_experiment_that_trains(tmp_path):
    folder = survey(tmp_path / "scans", names=("a [1]", "${b}", "2024_01"))
    (folder / "notes.txt").write_text("Flown in May.")
    before = sorted(folder.iterdir())
    settings = inspect(folder, "--classes", "ground=2", "${roof}=6")
    data = settings["data"]
    assert [len(data["dataset"]["splits"][split]) for split in ("train", "val")] == [2, 1]
    assert 9 in data["ignore"]
    assert "returns" in data["features"]
    assert settings["loss"]["class_weights"][0] == 1 < settings["loss"]["class_weights"][1] <= 3
    assert list(train(tmp_path / "scans.yaml", tmp_path / "run")["iou"]) == ["ground", "${roof}"]
    assert sorted(folder.iterdir()) == before


def test_lengths_follow_the_unit_and_steps_the_amount_of_data(tmp_path):
    metres, feet = (inspect(survey(tmp_path / name, unit)) for name, unit in (("m", 1), ("ft", 0.3048)))

    def radius(data):
        return next(float(name.removeprefix("height:")) for name in data["features"] if name.startswith("height:"))

    for length in (lambda data: data["voxel_size"], radius):
        assert length(feet["data"]) * 0.3048 == pytest.approx(length(metres["data"]), rel=0.1)  # two digits each
    assert [entry["name"] for entry in metres["data"]["classes"]] == ["ground", "building", "water"]
    more = inspect(survey(tmp_path / "more", names=range(12)))
    assert more["trainer"]["max_steps"] > metres["trainer"]["max_steps"]


@pytest.mark.parametrize(
    ("move", "up", "none"),
    [
        (lambda xyz: xyz, "z", -1),
        (lambda xyz: xyz[:, [1, 2, 0]], "y", 0),
        (lambda xyz: -xyz[:, [2, 0, 1]], "-x", -1),
        (lambda xyz: [5, 5, 12] - xyz, "-z", 0),
        (lambda xyz: xyz - [5, 5, -12], "z", -1),
    ],
)
def test_up_axis_and_things_are_found(tmp_path, move, up, none):
    data = inspect(objects(tmp_path / "scans", move, none))["data"]
    assert (data["up_axis"], data["instance_field"]) == (up, "instance")
    assert [entry["codes"] for entry in data["classes"] if entry.get("thing")] == [[6]]


@pytest.mark.parametrize("move", [lambda xyz: xyz, lambda xyz: [5, 5, 12] - xyz])
def test_experiments_with_instances_train(tmp_path, move):
    inspect(objects(tmp_path / "scans", move))
    assert "object_f1" in train(tmp_path / "scans.yaml", tmp_path / "run")


def test_the_written_rate_is_not_taken_for_the_users_choice_when_fine_tuning(tmp_path):
    assert "lr" in inspect(survey(tmp_path / "scans"))["optimizer"]
    experiment = f"experiment={tmp_path / 'scans.yaml'}"
    assert compose("train", [experiment])["finetuning"] == compose("train", ["experiment=lidar"])["finetuning"]
    assert compose("train", [experiment, "optimizer.lr=0.1"])["finetuning"]["lr_scale"] is None


def test_problems_are_named_and_bad_files_left_out(tmp_path, capsys):
    folder = survey(tmp_path / "scans", names=("train/a", "train/b", "val/c"))
    (folder / "train/cut.laz").write_bytes((folder / "train/a.laz").read_bytes()[:900])
    (folder / "val/again.laz").write_bytes((folder / "train/a.laz").read_bytes())
    write_cloud(folder / "train/bare.ply", PointCloud(yard(0)[0]))
    assert inspect(folder, status=1)["data"]["dataset"]["splits"]["train"] == ["train/a.laz", "train/b.laz"]
    problems = capsys.readouterr().out.partition("Problems:")[2]
    assert all(text in problems for text in ("cut.laz", "val/again.laz", "train/bare.ply", "'water' has only 6"))


def test_no_experiment_is_written_for_data_that_cannot_train(tmp_path, capsys):
    assert inspect(objects(tmp_path / "degrees", lambda xyz: xyz * [1e-5, 1e-5, 1] + [2, 48, 0]), status=2) is None
    assert "degrees" in capsys.readouterr().err
    assert inspect(survey(tmp_path / "scans"), "--label-field", "kind", status=2) is None
    assert "classification" in capsys.readouterr().err


def test_an_existing_experiment_is_replaced_only_on_request(tmp_path):
    folder = survey(tmp_path / "scans")
    first = inspect(folder)
    assert inspect(folder, "--voxel-size", "0.5", status=2) == first
    assert inspect(folder, "--voxel-size", "0.5", "--overwrite")["data"]["voxel_size"] == 0.5


@pytest.mark.parametrize(
    "words",
    [
        ["ground=2", "low plants=3,4"],
        ["ground=2,low plants=3,4"],
        ["{ground: 2, low plants: [3, 4]}"],
        ["{2: ground, 3: low plants, 4: low plants}"],
        ["[{name: ground, codes: 2}, {name: low plants, codes: [3, 4]}]"],
    ],
)
def test_class_maps_in_several_spellings(words):
    classes = parse_classes(words)
    assert (classes.names, classes.codes) == (("ground", "low plants"), ((2,), (3, 4)))


def test_a_class_map_that_cannot_be_read_shows_an_example():
    with pytest.raises(InputError, match="ground=2"):
        parse_classes(["ground=two"])


def test_a_split_by_file_does_not_hide_the_test_folder_of_another_site(tmp_path):
    dataset = inspect(survey(tmp_path / "scans"))["data"]["dataset"]
    other = survey(tmp_path / "other", names=["test/far"])
    assert [scene.name for scene in open_dataset(dataset, other).scenes("test")] == ["far"]


def test_empty_pixels_and_unlabelled_points_do_not_stop_training(tmp_path):
    for seed in range(2):
        xyz, codes, _ = yard(seed, 1000)
        codes = codes.astype(np.float32)
        xyz[:50], codes[:50], codes[50:80] = np.nan, 255, np.nan
        write_cloud(tmp_path / f"scans/{seed}.pcd", PointCloud(xyz, {"label": codes}))
    assert inspect(tmp_path / "scans")["data"]["ignore"] == [-1]
    assert list(train(tmp_path / "scans.yaml", tmp_path / "run")["iou"]) == ["class 2", "class 6"]


def test_labels_and_ids_may_be_column_vectors(tmp_path):
    (tmp_path / "scans").mkdir()
    xyz, codes, instance = yard(0)
    np.savez(tmp_path / "scans/a.npz", xyz=xyz, label=codes[:, None], instance=instance[:, None])
    data = inspect(tmp_path / "scans")["data"]
    assert (data["label_field"], data["instance_field"]) == ("label", "instance")


def test_a_file_of_zeros_is_used_if_zero_is_a_class(tmp_path):
    folder = survey(tmp_path / "scans", names=("train/a", "val/b"))
    write_cloud(folder / "train/plain.laz", PointCloud(yard(5)[0], {"classification": np.zeros(3000, np.uint8)}))
    assert inspect(folder)["data"]["dataset"]["splits"] == {"train": ["train/a.laz"]}
    assert inspect(folder, "--overwrite", "--classes", "background=0,2", "roof=6")["data"]["dataset"]["splits"] is None


def test_an_id_of_zero_on_both_stuff_and_things_is_reported(tmp_path, capsys):
    folder = objects(tmp_path / "scans", lambda xyz: xyz, none=0)
    xyz, codes, instance = yard(2)
    write_cloud(folder / "mixed.ply", PointCloud(xyz, {"label": codes, "instance": instance.clip(min=0)}))
    inspect(folder, "--classes", "ground=2", "box=6")
    assert "Make it -1 in: mixed.ply." in capsys.readouterr().out


def test_class_names_in_a_map_by_code_may_be_numbers():
    assert parse_classes(["{2: 10, 6: 20}"]).names == ("10", "20")
