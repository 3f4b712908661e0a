import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch

from stratformer.data.sources import open_dataset
from stratformer.errors import InputError
from tests.data.benchmarks.miniatures import ALIGNMENT, SCANNET_LAYOUTS, SCANNET_SPLITS, scannet_scan


def dataset(root, **options):
    return open_dataset({"kind": "scannet", **options}, root)


@pytest.fixture
def raw(tmp_path):
    return SCANNET_LAYOUTS["raw"](tmp_path)


@pytest.mark.parametrize(
    ("layout", "classes"), [("raw", 20), ("raw", 200), ("pth", 20), ("pointcept", 20), ("pointcept", 200)]
)
def test_every_layout_gives_the_scans_as_they_were_meant(tmp_path, layout, classes):
    data = dataset(SCANNET_LAYOUTS[layout](tmp_path), num_classes=classes)
    for split, names in SCANNET_SPLITS.items():
        scenes = pickle.loads(pickle.dumps(data.scenes(split)))
        assert [scene.name for scene in scenes] == names
        for scene in scenes:
            cloud, (scan, ids) = scene.load(), scannet_scan(scene.name)
            np.testing.assert_allclose(cloud.xyz, scan.xyz - scan.xyz.mean(0) * (layout == "pth"), atol=1e-6)
            np.testing.assert_array_equal(cloud.colour(), scan.colour / np.float32(255))
            assert scene.labelled == ("label" in cloud.fields) == (split != "test")
            if scene.labelled:
                indices = data.classes.encode(cloud.fields["label"], scene.name)
                np.testing.assert_array_equal(indices, ids[:, 2 if classes == 20 else 3])
                things = np.isin(indices, data.classes.things)  # scene0217_00 too has the first copy's numbers
                first = 2 * (layout == "pth")
                np.testing.assert_array_equal(cloud.fields["instance"][things], scan.objects[things] - first)


def test_the_class_maps(raw):
    few, many = dataset(None).classes, dataset(raw, num_classes=200).classes
    assert few.output_codes == (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16, 24, 28, 33, 34, 36, 39)
    assert few.things == tuple(range(2, 20)) and few.names[14] == "refrigerator"
    assert len(many) == 200 and set(range(200)) - set(many.things) == {0, 2}
    assert many.names[:6] == ("wall", "chair", "floor", "table", "id 5", "couch") and many.output_codes[-1] == 1191
    assert dataset(None, num_classes=200).classes.codes == many.codes


def test_segments_become_superpoints(raw):
    cloud, (scan, _) = dataset(raw).scenes("val")[0].load(), scannet_scan("scene0011_00")
    assert len(np.unique(cloud.fields["superpoint"])) == 16
    np.testing.assert_array_equal(cloud.fields["superpoint"] // 70, scan.objects)


def test_alignment_is_optional_and_defaults_to_the_identity(raw):
    without_file, with_file = dataset(raw, axis_align=True).scenes("val")
    np.testing.assert_array_equal(without_file.load().xyz, scannet_scan(without_file.name)[0].xyz)
    xyz = scannet_scan(with_file.name)[0].xyz
    np.testing.assert_allclose(with_file.load().xyz, (ALIGNMENT @ np.c_[xyz, np.ones(len(xyz))].T).T[:, :3])
    assert with_file.sources != dataset(raw).scenes("val")[1].sources  # so the cache tells them apart


@pytest.mark.parametrize("absent", ["*.labels.ply", "*.json", "*.tsv"])
def test_a_partial_download_gives_the_same_labels(raw, absent):
    complete = [scene.load().fields["label"] for scene in dataset(raw).scenes("train")]
    for path in list(raw.rglob(absent)):
        path.unlink()
    np.testing.assert_array_equal([scene.load().fields["label"] for scene in dataset(raw).scenes("train")], complete)
    if absent != "*.labels.ply":
        with pytest.raises(InputError, match=f"labels of scene0000_00 need .*{absent[2:]}"):
            dataset(raw, num_classes=200).scenes("train")


def test_missing_split_lists_say_where_to_get_them(raw):
    (raw / "Tasks/Benchmark").mkdir(parents=True)
    (raw / "scannetv2_val.txt").rename(raw / "Tasks/Benchmark/scannetv2_val.txt")
    for split in ("train", "test"):
        (raw / f"scannetv2_{split}.txt").unlink()
    assert [len(dataset(raw).scenes(split)) for split in ("val", "test")] == [2, 1]
    with pytest.raises(InputError, match=r"scannetv2_train\.txt is missing.*ScanNet/ScanNet.*Tasks/Benchmark"):
        dataset(raw).scenes("train")


def test_a_missing_scan_is_not_skipped(raw):
    shutil.rmtree(raw / "scans/scene0270_00")
    with pytest.raises(InputError, match=r"lacks 1 of the 3 scans.*scene0270_00"):
        dataset(raw).scenes("train")


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".aggregation.json", '{"segGroups": [{"id'),
        (".aggregation.json", "[]"),
        ("_vh_clean_2.0.010000.segs.json", '{"segIndices": [7, 42]}'),
        ("_vh_clean_2.ply", "ply\n"),
        (".txt", "axisAlignment = 1 0 0"),
    ],
)
def test_a_damaged_file_names_its_scan(raw, suffix, content):
    (raw / f"scans/scene0000_00/scene0000_00{suffix}").write_text(content)
    with pytest.raises(InputError, match="scene0000_00"):
        dataset(raw, axis_align=True).scenes("train")[0].load()


def test_pth_files_written_under_numpy_1_and_in_torchs_old_format(tmp_path):
    scene = dataset(SCANNET_LAYOUTS["pth"](tmp_path)).scenes("val")[0]
    (path,), expected = scene.sources, scene.load().xyz
    arrays = torch.load(path, weights_only=False)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content.replace(b"numpy._core.", b"numpy.core."))
    np.testing.assert_array_equal(scene.load().xyz, expected)
    torch.save(arrays, path, _use_new_zipfile_serialization=False)
    np.testing.assert_array_equal(scene.load().xyz, expected)


ROWS = np.zeros((3, 3))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"coord": ROWS}, "should hold a tuple"),
        ((ROWS, ROWS + 200, ROWS[0], ROWS[0]), r"outside -1\.\.1"),
        ((ROWS, ROWS, ROWS[0] + 20, ROWS[0]), "label 20"),
        ((ROWS, ROWS, ROWS[0], np.zeros(5)), "its instance has the shape"),
        ((ROWS, ROWS, np.array([{}, {}, {}]), ROWS[0]), "not a torch file of tensors"),
        ((ROWS, ROWS, ROWS[0], range(3)), "could run code"),
    ],
)
def test_a_bad_pth_file_is_refused(tmp_path, content, message):
    (tmp_path / "val").mkdir()
    torch.save(content, tmp_path / "val/scene0011_00_inst_nostuff.pth")
    with pytest.raises(InputError, match=message):
        dataset(tmp_path).scenes("val")[0].load()


def test_settings_that_a_layout_cannot_serve(tmp_path):
    root = SCANNET_LAYOUTS["pth"](tmp_path)
    for options, message in [({"num_classes": 200}, "needs raw"), ({"axis_align": True}, "needs the raw")]:
        with pytest.raises(InputError, match=message):
            dataset(root, **options).scenes("train")
    with pytest.raises(InputError, match="20 or 200"):
        dataset(root, num_classes=40)
    with pytest.raises(InputError, match="neither scans/ nor train/"):
        dataset(root / "val").scenes("train")


def test_alignment_is_refused_where_no_scan_has_one(raw):
    for path in raw.glob("scans/*/*.txt"):
        path.unlink()
    with pytest.raises(InputError, match=r"axis_align needs the file type \.txt"):
        dataset(raw, axis_align=True).scenes("val")
