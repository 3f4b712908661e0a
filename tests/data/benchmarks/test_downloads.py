"""SemanticKITTI, nuScenes and ScanNet++, on miniatures of their downloads."""

import json

import numpy as np
import pytest

from stratformer.data.setup import DataSetup
from stratformer.data.sources import open_dataset
from stratformer.errors import InputError
from stratformer.io import PointCloud, write_cloud
from stratformer.training.config.command import compose
from tests.data.helpers import first_samples


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | np.ndarray) else json.dumps(content)
    path.write_bytes(text.encode() if isinstance(text, str) else text.tobytes())


def sweep(seed, columns):
    return np.random.default_rng(seed).random((60, columns), np.float32)


def semantickitti(root):
    for number in range(22):
        folder = root / f"dataset/sequences/{number:02}"
        put(folder / "velodyne/000000.bin", sweep(number, 4))
        put(folder / "voxels/000000.bin", "no scan")
        if number <= 10:
            put(folder / "labels/000000.label", np.uint32([10 + (1 << 16), 252 + (1 << 16), 60, 52] * 15))


def nuscenes(root):
    for version, drives in (("trainval", (1, 3)), ("test", (77,))):
        tables, rows = root / f"v1.0-{version}", []
        put(tables / "scene.json", [{"token": f"s{n}", "name": f"scene-{n:04}"} for n in drives])
        put(tables / "sample.json", [{"token": f"m{n}", "scene_token": f"s{n}"} for n in drives])
        for n in drives:
            put(root / f"samples/LIDAR_TOP/{n}.pcd.bin", sweep(n, 5))
            put(root / f"lidarseg/{n}.bin", np.uint8([0, 1, 2, 3] * 15))
            for token, folder in ((f"t{n}", "samples/LIDAR_TOP"), ("c", "samples/CAM_BACK"), ("b", "sweeps/LIDAR_TOP")):
                row = {"token": token, "sample_token": f"m{n}", "filename": f"{folder}/{n}.pcd.bin"}
                rows.append(row | {"is_key_frame": token != "b"})
        put(tables / "sample_data.json", rows)
    labels = [{"sample_data_token": f"t{n}", "filename": f"lidarseg/{n}.bin"} for n in (1, 3)]
    put(root / "v1.0-trainval/lidarseg.json", labels)
    names = ["noise", "human.pedestrian.child", "vehicle.ego", "static.vegetation"]
    put(
        root / "v1.0-trainval/category.json", [{"index": index, "name": name} for index, name in enumerate(names)][::-1]
    )


def scannetpp(root):
    put(root / "metadata/semantic_benchmark/top100.txt", "wall\nsocket\noffice chair\n")
    put(root / "metadata/semantic_benchmark/top100_instance.txt", "socket\noffice chair\n")
    put(root / "metadata/semantic_benchmark/map_benchmark.csv", "class,semantic_map_to\nwall,\narmchair,office chair\n")
    groups = {"socket": [1], "wall": [0, 1], "armchair": [2], "harp": [0, 3]}
    for seed, (listing, folder) in enumerate(
        [("nvs_sem_train", "data"), ("nvs_sem_val", "data"), ("sem_test", "sem_test")]
    ):
        put(root / f"splits/{listing}.txt", f"id{seed}\n")
        scans, table = root / folder / f"id{seed}/scans", sweep(seed, 6)
        write_cloud(scans / "mesh_aligned_0.05.ply", PointCloud(table[:, :3], {"rgb": np.uint8(table[:, 3:] * 255)}))
        if folder == "data":
            put(scans / "segments.json", {"segIndices": [0, 1, 2, 3] * 15})
            put(scans / "segments_anno.json", {"segGroups": [{"label": k, "segments": v} for k, v in groups.items()]})


@pytest.mark.parametrize(
    ("write", "counts", "val", "names", "objects"),
    [
        (semantickitti, [10, 1, 11], "08/000000", ["car", "car", "road", None], 2),
        (nuscenes, [1, 1, 1], "t3", [None, "pedestrian", None, "vegetation"], 0),
        (scannetpp, [1, 1, 1], "id1", ["wall", "socket", "office chair", None], 2),
    ],
)
def test_a_download_gives_its_splits_classes_and_samples(tmp_path, write, counts, val, names, objects):
    write(tmp_path)
    overrides = [f"data={write.__name__}", f"data.root={tmp_path}", *["data.instance_field=instance"] * bool(objects)]
    data = DataSetup(compose("train", overrides)["data"])
    splits = [data.dataset.scenes(split) for split in ("train", "val", "test")]
    assert list(map(len, splits)) == counts
    assert splits[1][0].name == val
    assert not splits[2][0].labelled and len(splits[2][0].load()) == 60
    truth = data.preprocessing.annotations(splits[1][0].load(), val, data.classes)
    assert [None if label < 0 else data.classes.names[label] for label in truth["labels"][:4]] == names
    assert len(set(truth.get("instances", ())) - {-1}) == objects
    assert first_samples(data.prepare(0), 1)[0].features.shape[1] == data.preprocessing.in_channels


@pytest.mark.parametrize(
    ("write", "damaged", "message"),
    [
        (semantickitti, "dataset/sequences/08/velodyne/000000.bin", "whole rows of 4 float32"),
        (semantickitti, "dataset/sequences/08/labels/000000.label", "has 60 points, but its label"),
        (nuscenes, "v1.0-trainval/category.json", r"category\.json is damaged"),
        (scannetpp, "data/id1/scans/segments.json", r"segments\.json is damaged"),
    ],
)
def test_a_file_that_is_cut_short_is_named(tmp_path, write, damaged, message):
    write(tmp_path)
    (tmp_path / damaged).write_bytes((tmp_path / damaged).read_bytes()[:-4])
    with pytest.raises(InputError, match=message):
        open_dataset({"kind": write.__name__}, tmp_path).scenes("val")[0].load()
