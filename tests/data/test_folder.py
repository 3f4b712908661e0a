import numpy as np
import pytest

from stratformer.data.demo import DemoDataset
from stratformer.data.setup import DataSetup
from stratformer.data.sources import open_dataset
from stratformer.errors import InputError
from stratformer.io import PointCloud, write_cloud
from tests.data.helpers import field_scan, first_samples, setup_for, write_folder


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "scans [2024], été", count=400)


def names(root, split, **options):
    return [scene.name for scene in open_dataset({"kind": "folder", **options}, root).scenes(split)]


def test_scenes_are_found_in_nested_folders_and_any_format(root):
    for name in ("north/site.1.LAZ", "north/deep/x.pcd", "y.csv", ".hidden/z.ply", "._a.ply"):
        write_cloud(root / "train" / name, field_scan(400))
    (root / "train" / "notes.md").write_text("no scan")
    assert names(root, "train") == ["a", "b", "north/deep/x", "north/site.1", "y"]
    assert sum(setup_for(root, features=["colour"]).prepare(0).statistics["label_counts"]) == 5 * 400


def test_splits_can_be_listed(root):
    write_cloud(root / "odd [1].ply", field_scan(10))
    splits = {"train": ["train/a.*", "odd [1].ply", "val"], "val": "train/b.ply"}
    assert names(root, "train", splits=splits) == ["a", "odd [1]", "val/c"]
    assert names(root, "val", splits=splits) == ["train/b"]
    with pytest.raises(InputError, match=r"'\*\.las', which matches nothing"):
        names(root, "val", splits={"val": ["*.las"]})


def test_columns_of_headerless_text_can_be_named(tmp_path):
    for seed, split in enumerate(("val", "train")):
        cloud = field_scan(50, seed=seed)
        (tmp_path / split).mkdir()
        np.savetxt(tmp_path / split / "a.txt", np.column_stack([cloud.fields["label"], cloud.xyz]))
    train = setup_for(tmp_path, dataset={"kind": "folder", "columns": "label x y z"}).prepare(0)
    assert train.statistics["label_counts"] == np.unique(cloud.fields["label"], return_counts=True)[1].tolist()


def test_two_files_cannot_share_a_name(root):
    write_cloud(root / "train/a.las", field_scan(10))
    with pytest.raises(InputError, match="both be the scene 'a'"):
        names(root, "train")


def test_missing_and_empty_folders_are_named(root):
    with pytest.raises(InputError, match="nowhere does not exist"):
        setup_for(root / "nowhere").prepare(0)
    (root / "val/c.ply").unlink()
    with pytest.raises(InputError, match="val split is empty"):
        setup_for(root).prepare(0)
    (root / "val").rmdir()
    with pytest.raises(InputError, match="val does not exist"):
        setup_for(root).prepare(0)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_one_unknown_label_in_any_file_stops_the_run_before_it_starts(root, split):
    cloud = field_scan(400, seed=7)
    cloud.fields["label"][-1] = 42
    write_cloud(root / split / "late.ply", cloud)
    with pytest.raises(InputError, match=r"late\.ply: label 42"):
        setup_for(root).prepare(0)
    assert len(setup_for(root, ignore=[42]).prepare(0))


def test_missing_label_field_lists_the_fields(root):
    with pytest.raises(InputError, match=r"has no label field 'kind'.*label, instance.*data\.label_field"):
        setup_for(root, label_field="kind").prepare(0)


def test_split_of_ignored_labels_is_refused(root):
    with pytest.raises(InputError, match="train split has no labelled point"):
        setup_for(root, classes=["wall"], ignore=[2, 4]).prepare(0)


def test_doubtful_scenes_are_reported_but_do_not_stop_the_run(root, caplog):
    grey = field_scan(50, seed=7)
    for channel in ("red", "green", "blue"):
        grey.fields[channel][:] = 9
    write_cloud(root / "train/grey.ply", grey)
    write_cloud(root / "train/void.ply", PointCloud(grey.xyz * np.nan, grey.fields))
    write_cloud(root / "test/hidden.ply", PointCloud(grey.xyz + 1, {"rgb": np.uint8(grey.xyz)}))
    classes = [{"name": "ground", "codes": [2, 4]}, {"name": "water", "codes": 9}]
    train = setup_for(root, features=["colour"], classes=classes).prepare(0)
    assert {sample.name for sample in first_samples(train, 99)} == {"a", "b", "grey"}
    for words in ("same colour", "grey.ply", "no usable points", "void.ply", "hidden.ply", "'water' has no points"):
        assert words in caplog.text


def test_a_class_may_claim_a_noise_code(root):
    poles = [{"name": "pole", "codes": 7}]
    assert setup_for(root, classes=poles, label_field="Classification").preprocessing.noise_codes == (18,)
    assert setup_for(root, classes=poles).preprocessing.noise_codes == (7, 18)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"voxel": 1}, r"no setting 'data\.voxel'\. Did you mean 'data\.voxel_size'"),
        ({"voxel_size": None}, r"data\.voxel_size is not set"),
        ({"classes": None}, r"data\.classes is not set"),
        ({"label_field": None}, r"data\.label_field=None"),
        ({"instance_field": 7}, r"data\.instance_field=7"),
        ({"crop_points": 0}, r"data\.crop_points"),
        ({"crop_shape": "ball"}, "'column' or 'sphere'"),
        ({"classes": ["a"], "instance_field": "instance"}, "thing: true"),
        ({"dataset": {"kind": "os.system"}}, r"kind=os\.system is not one of"),
        ({"dataset": {"kind": "folder", "area": 5}}, r"data\.dataset\.area"),
    ],
)
def test_bad_settings_are_explained_without_reading_files(changes, message):
    with pytest.raises(InputError, match=message):
        setup_for("nowhere", **changes)


def test_demo_rooms_have_every_class_and_train_like_their_files(tmp_path):
    options = {"train_rooms": 2, "held_out_rooms": 1, "density": 100}
    DemoDataset(**options).write(tmp_path)
    config = {"dataset": {"kind": "demo", **options}, "voxel_size": 0.1, "crop_points": 4000, "batch_points": 4000}
    config |= {"features": ["colour"], "instance_field": "instance"}
    generated, read = (first_samples(DataSetup(config | {"root": root}).prepare(0)) for root in (None, tmp_path))
    assert len(generated) == 2
    for one, other in zip(generated, read, strict=True):
        np.testing.assert_array_equal(one.xyz, other.xyz)
        np.testing.assert_array_equal(one.features, other.features)
        assert set(one.labels) == set(range(5))
        np.testing.assert_array_equal(one.instances >= 0, np.isin(one.labels, DemoDataset.classes.things))
        assert one.instances.max() >= 2


def test_patterns_pass_over_the_files_that_accompany_scans(root):
    (root / "train/a.lax").write_bytes(b"index")
    (root / "train/logs").mkdir()
    assert names(root, "train", splits={"train": "train/*"}) == ["a", "b"]


def test_nan_labels_are_ignored(root):
    cloud = field_scan(400)
    cloud.fields["label"] = np.where(np.arange(400) < 30, np.nan, cloud.fields["label"])
    write_cloud(root / "train/a.ply", cloud)
    assert sum(setup_for(root).prepare(0).statistics["label_counts"]) == 770


def test_the_largest_float_is_no_instance_id(root):
    setup = setup_for(root, instance_field="instance")
    cloud = PointCloud(np.eye(3), {"label": np.full(3, 4), "instance": np.array([1, np.finfo(float).max, np.inf])})
    with np.errstate(invalid="raise"):
        assert (setup.preprocessing.select(cloud, "trees", setup.classes).instances >= 0).tolist() == [1, 0, 0]


@pytest.mark.parametrize(("voxel_size", "suits"), [(0.25, True), (0.00025, False)])
def test_scans_in_another_unit_are_reported(root, caplog, voxel_size, suits):
    setup_for(root, voxel_size=voxel_size).prepare(0)
    assert ("another unit" not in caplog.text) == suits
