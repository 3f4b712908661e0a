"""Features that a user might write, partial labels, and folds."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from stratformer.data import ClassMap, Feature, Preprocessing
from stratformer.data.samples import collate
from stratformer.data.sources import open_dataset, stored_description
from stratformer.errors import InputError
from stratformer.io import PointCloud, write_cloud
from tests.data.helpers import CLASSES, field_scan, first_samples, setup_for, write_folder

FITTED = []


class AboveLowest(Feature):
    paths = ("file",)

    def __init__(self, file=None):
        self.gain = torch.tensor(float(len(file or "")))

    def fit(self, pieces, anchor):
        FITTED.append(sum(map(len, pieces)))
        return lambda xyz: xyz[:, 2] - anchor[2]

    def strata(self, values):
        return values > 0.5

    def encode(self, values, xyz, voxel_size):
        return values * self.gain.item()

    def state_dict(self):
        return {"gain": self.gain}

    def load_state_dict(self, state):
        self.gain = state["gain"]


def own(file):
    return {"_target_": f"{__name__}.AboveLowest", "file": file}


def network_input(preprocessing, cloud):
    points = preprocessing.add_heights(preprocessing.select(cloud, "scan"), np.zeros(3))
    return preprocessing.voxelise(points, np.zeros(3))


def test_a_scene_wide_feature_is_fitted_once_before_augmentation_and_again_for_other_weights(tmp_path):
    root, FITTED[:] = write_folder(tmp_path / "scans", count=500), []
    settings = {"cache_dir": str(tmp_path / "cache"), "augment": {"stretch": {"factor": [3, 3]}}}
    for file, fits in (("ab", 2), ("cd", 2), ("abc", 4)):
        train = setup_for(root, features=[own(file)], **settings).prepare(0)
        (sample,) = first_samples(pickle.loads(pickle.dumps(train)), 1)
        np.testing.assert_allclose(sample.features[:, 0] / len(file), sample.xyz[:, 2] / 3, atol=1e-4)
        assert len(FITTED) == fits


def test_a_features_weights_are_stored_and_its_paths_are_not():
    stored = Preprocessing(1.0, ("constant", own("/home/ann/weights"))).to_dict()
    assert "ann" not in str(stored)
    assert replace(Preprocessing.from_dict(stored), up_axis="y").parts[1].gain == 17


def test_strata_share_no_voxel():
    cloud = PointCloud([[0, 0, 0], [0.1, 0, 0.2], [0, 0, 0.7]])
    assert network_input(Preprocessing(1.0, (own("a"),)), cloud)[1].tolist() == [0, 0, 1]


def test_the_central_point_does_not_depend_on_the_order_of_rows():
    cloud, preprocessing = field_scan(), Preprocessing(1.0, ("field:serial",), voxel_point="central")
    orders = (slice(None), np.random.default_rng(0).permutation(len(cloud)))
    np.testing.assert_array_equal(
        *(np.sort(network_input(preprocessing, cloud.select(o))[0].features, 0) for o in orders)
    )


def test_the_grid_offset_gives_each_point_of_a_sample_a_cell_of_its_own():
    sample, _ = network_input(Preprocessing(0.5), field_scan(origin=(0.3, 0.2, 0)))
    assert len(np.unique(np.floor((sample.xyz + sample.grid_offset) / 0.5), axis=0)) == len(sample)


def test_surface_normals_turn_with_the_points_or_are_estimated_facing_inward():
    floor = np.column_stack([np.mgrid[:9, :9].reshape(2, -1).T, np.zeros(81)])
    room = np.vstack([floor, floor + np.array([0, 0, 9])])
    estimated, _ = network_input(Preprocessing(0.5, ("surface_normals",)), PointCloud(room))
    np.testing.assert_allclose(estimated.features[:, 2], np.repeat([1, -1], 81), atol=1e-4)
    cloud = PointCloud(room, {"nx": np.zeros(162), "normal_y": np.full(162, 2.0), "nz": np.zeros(162)})
    given, _ = network_input(Preprocessing(0.5, ("surface_normals",), up_axis="y"), cloud)
    np.testing.assert_allclose(given.features, np.tile([0, 0, 1], (162, 1)))


@pytest.mark.parametrize(
    ("origin", "first"),
    [("minimum", [0, 0, 0]), ("centre", [-1, -2, 0]), ("file", [5, 5, 5]), ("file_centred", [-1, -2, 5])],
)
def test_coordinates_have_the_origin_and_scale_that_a_recipe_asks_for(origin, first):
    preprocessing = Preprocessing(1.0, ({"kind": "xyz", "origin": origin, "scale": 0.5},))
    assert network_input(preprocessing, PointCloud([[10, 10, 10], [14, 18, 12]]))[0].features[0].tolist() == first


@pytest.mark.parametrize("files", ["b", "b.ply", "b*", ["x", "[b]"]])
def test_codes_can_mean_several_classes_in_some_files(tmp_path, files):
    root = write_folder(tmp_path, count=200)
    data = setup_for(root, recode=[{"files": files, "codes": {4: ["tree", "ground"], 2: None}}])
    samples = {sample.name: sample for sample in first_samples(data.prepare(0))}
    assert set(samples["a"].labels) == {0, 1} and not samples["a"].candidates.any()
    assert set(samples["b"].labels) == {-1}
    np.testing.assert_array_equal(collate([samples["b"]]).candidates.all(dim=1), samples["b"].xyz[:, 2] > 0.5)
    stored = ClassMap.from_dict(data.for_checkpoint()["classes"].to_dict())
    assert [stored.for_scene(name).encode(np.array([4]), "").item() for name in ("a", "b", "train/b")] == [1, -2, -2]


@pytest.mark.parametrize(
    ("rule", "message"),
    [({"files": "nl_*", "codes": {1: "tree"}}, "matches no scene"), ({"codes": {1: "bush"}}, "names 'bush'")],
)
def test_a_rule_that_cannot_work_is_refused(tmp_path, rule, message):
    with pytest.raises(InputError, match=message):
        setup_for(write_folder(tmp_path, count=50), recode=[rule]).prepare(0)


def test_a_class_remembers_which_classes_it_comes_from():
    classes = ClassMap.from_dict({"classes": [{"name": "plant", "from": ["tree", "bush"]}, CLASSES[0]]})
    assert ClassMap.from_dict(classes.to_dict()).origins == (("tree", "bush"), ("ground",))


@pytest.mark.parametrize("folders", [[""], ["train", "val"]])
def test_folds_hold_every_scan_once_and_stay_as_stored_when_scans_are_added(tmp_path, folders):
    def paths(dataset, split):
        return {scene.path for scene in dataset.scenes(split)}

    scans = {tmp_path / folders[number % len(folders)] / f"{number}.ply" for number in range(7)}
    for path in (*scans, tmp_path / "test/kept.ply"):
        write_cloud(path, field_scan(5))
    folds = [open_dataset({"fold": f"{fold}/3"}, tmp_path) for fold in (1, 2, 3)]
    vals = [paths(fold, "val") for fold in folds]
    assert sorted(map(len, vals)) == [2, 2, 3] and set.union(*vals) == scans
    assert all(paths(fold, "train") == scans - val for fold, val in zip(folds, vals, strict=True))
    stored = stored_description({"fold": "1/3", **folds[0].settled()})
    write_cloud(tmp_path / folders[0] / "new.ply", field_scan(5))
    assert paths(open_dataset(stored_description(stored), tmp_path), "val") == vals[0]
