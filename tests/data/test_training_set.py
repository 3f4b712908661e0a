import pickle
from collections import Counter

import numpy as np
import pytest
from scipy.spatial import cKDTree

from stratformer.data.sampling.plan import SampleKey
from stratformer.data.store.statistics import point_spacing
from stratformer.io import PointCloud, write_cloud
from tests.data.helpers import field_scan, first_samples, setup_for, write_folder

AUGMENT = {name: {} for name in ("mix", "thin", "scale", "rotate", "terrain", "jitter", "colour_jitter")}
AUGMENTED = {"augment": AUGMENT, "features": ["colour", "relief:2"], "instance_field": "instance"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("scans"))


def test_sample_depends_on_seed_and_key_alone(root):
    train = setup_for(root, **AUGMENTED).prepare(seed=1)
    key = SampleKey(epoch=2, number=3, scene=1)
    expected = train[key].features
    first_samples(train)
    np.testing.assert_array_equal(train[key].features, expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(train))[key].features, expected)
    others = [train[key._replace(epoch=3)], train[key._replace(number=4)], setup_for(root, **AUGMENTED).prepare(2)[key]]
    assert not any(np.array_equal(other.features, expected) for other in others)


def test_training_does_not_depend_on_the_origin(root, tmp_path):
    far = write_folder(tmp_path, origin=(770_500.0, 6_277_500.0, 250.0))
    near_samples, far_samples = (first_samples(setup_for(folder, **AUGMENTED).prepare(0)) for folder in (root, far))
    for one, other in zip(near_samples, far_samples, strict=True):
        np.testing.assert_allclose(one.xyz, other.xyz, atol=1e-5)
        np.testing.assert_allclose(one.features, other.features, atol=1e-4)


def test_batches_keep_to_the_budget_whatever_augmentation_adds(root):
    train = setup_for(root, **AUGMENTED).prepare(0)
    assert {sum(len(train[key]) for key in batch) for batch in train.plan().batches(0)} == {600}


def test_a_small_scene_reaches_the_network_as_in_evaluation(root):
    setup = setup_for(root, voxel_size=0.01, crop_points=5000, batch_points=5000, features=["colour", "height:1"])
    cloud = setup.dataset.scenes("train")[0].load()
    points = setup.preprocessing.select(cloud, "a", setup.classes)
    anchor, _ = points.bounds()
    expected, _ = setup.preprocessing.voxelise(setup.preprocessing.add_heights(points, anchor), anchor)
    sample = setup.prepare(0)[SampleKey(0, 0, 0)]
    distances, rows = cKDTree(expected.xyz).query(sample.xyz)
    assert len(sample) == len(expected) and not distances.any()
    np.testing.assert_array_equal(sample.labels, expected.labels[rows])
    np.testing.assert_array_equal(sample.features[:, 3], expected.features[rows, 3])


@pytest.mark.parametrize("shape", ["column", "sphere"])
def test_crop_leaves_no_hole(root, shape):
    train = setup_for(root, voxel_size=0.001, crop_shape=shape, features=["field:serial"]).prepare(0)
    xyz = field_scan(seed=0).xyz
    for number in range(5):
        rows = train[SampleKey(0, number, 0)].features[:, 0].astype(int)
        middle = np.median(xyz[rows], axis=0)
        assert len(rows) == 300
        assert np.isin(cKDTree(xyz).query(middle, k=80)[1], rows).all()


@pytest.mark.parametrize(("draw", "ratio"), [("by_size", 4), ("uniform", 1)])
def test_scenes_are_drawn_by_size_or_uniformly(tmp_path, draw, ratio):
    write_cloud(write_folder(tmp_path) / "train/b.ply", field_scan(12_000, side=40))
    plan = setup_for(tmp_path, voxel_size=0.001, draw=draw, passes=3).prepare(0).plan()
    counts = Counter(key.scene for batch in plan.batches(0) for key in batch)
    assert counts[1] == ratio * counts[0] == (120 if draw == "by_size" else 3)


def test_balanced_crops_find_a_rare_class(tmp_path):
    cloud = field_scan(20_000, side=50)
    cloud.fields["label"][:] = np.where(np.arange(len(cloud)) == 77, 4, 2)
    write_cloud(write_folder(tmp_path) / "train/a.ply", cloud)

    def hits(balance, classes=None):
        train = setup_for(tmp_path, voxel_size=0.001, crop_balance=balance, crop_classes=classes).prepare(0)
        return sum(train[SampleKey(0, number, 0)].labels.any() for number in range(30))

    assert hits(0) < 4 < 9 < hits(1) < hits(1, ["tree"]) == 30


@pytest.mark.parametrize(
    "xyz", [[[1, 2, 3]], [[1, 2, 3]] * 50, [[0, 0, z] for z in range(5000)], [[0, 0, 0], [1e7, 1e7, 0]]]
)
def test_degenerate_scenes_train(tmp_path, xyz):
    write_cloud(write_folder(tmp_path, count=20) / "train/a.ply", PointCloud(xyz, {"label": np.full(len(xyz), 2)}))
    train = setup_for(tmp_path, features=["relief:1", "normals"], augment={"thin": {}, "rotate": {}}).prepare(0)
    sample = train[SampleKey(0, 0, 0)]
    assert 0 < len(sample) <= 300 and np.isfinite(sample.features).all()
    assert np.isfinite(train.statistics["crop_extent"]).all()


def test_statistics_describe_the_training_data(root):
    statistics = setup_for(root).prepare(0).statistics
    labels = np.concatenate([field_scan(seed=seed).fields["label"] for seed in (0, 1)])
    assert statistics["label_counts"] == [(labels == 2).sum(), (labels == 4).sum()]
    assert statistics["extent"] == pytest.approx([20, 20, 5], abs=0.1)
    assert statistics["spacing"] == pytest.approx(point_spacing(field_scan().xyz), rel=0.1)
    assert statistics["crop_extent"][:2] == pytest.approx([7.3, 7.3], abs=1)  # 300 of about 2,500 voxels on 20 x 20


@pytest.mark.parametrize("side", [20, 150])
def test_spacing_of_a_grid_is_its_step_even_with_duplicates(side):
    grid = np.mgrid[:side, :side, :1].reshape(3, -1).T * 0.2
    assert point_spacing(np.vstack([grid, grid])) == pytest.approx(0.2)
