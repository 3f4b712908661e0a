import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.spatial import cKDTree

from stratformer.data.sampling import validation
from stratformer.data.sampling.plan import SampleKey
from stratformer.data.sources.scenes import FileScene
from stratformer.data.store import cache, preparation, statistics
from stratformer.data.store.prepared import PreparedScene
from stratformer.errors import InputError
from stratformer.io import write_cloud
from tests.data.helpers import field_scan, first_samples, setup_for, write_folder


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "data", count=600)


@pytest.fixture
def prepare(root, tmp_path):
    return lambda **changes: setup_for(root, cache_dir=str(tmp_path / "cache"), **changes).prepare(0)


@pytest.fixture
def reads(monkeypatch):
    """The names of the scenes whose files have been read."""
    names, chunks = [], FileScene.chunks
    monkeypatch.setattr(FileScene, "chunks", lambda scene, size: names.append(scene.name) or chunks(scene, size))
    return names


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a file of some thousand points take the route of one with many millions."""
    for module in (statistics, preparation, validation):
        monkeypatch.setattr(module, "CHUNK_POINTS", 3000)
    monkeypatch.setattr(preparation, "_PART_POINTS", 4000)
    monkeypatch.setattr(preparation, "_PLANNING_STRIDE", 16)
    monkeypatch.setattr(preparation, "_BLOCK_POINTS", 200)


def prepared_scene(cloud, folder, **changes):
    write_cloud(folder / "scan.ply", cloud)
    setup = setup_for(folder, features=["field:serial"], **changes)
    preparation.write_blocks(FileScene("scan", folder / "scan.ply"), setup.preprocessing, setup.classes, folder)
    return PreparedScene("scan", folder, in_memory=False), setup.preprocessing


def test_files_are_read_once_and_give_the_samples_of_an_uncached_run(root, prepare, reads):
    prepare()
    train = prepare(features=["constant"], crop_balance=0.0)
    assert sorted(reads) == ["a", "b", "c"]
    assert len(pickle.dumps(train)) < 10_000  # workers get an index, not the points
    for cached, direct in zip(first_samples(train), first_samples(setup_for(root).prepare(0)), strict=True):
        np.testing.assert_array_equal(cached.xyz, direct.xyz)


def test_changed_source_is_noticed_even_with_its_old_size_and_date(root, prepare, reads, tmp_path):
    before, path = prepare().statistics["label_counts"], root / "train/a.ply"
    status, files = path.stat(), len(list((tmp_path / "cache").rglob("*")))
    write_cloud(path, field_scan(600, seed=9))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert prepare().statistics["label_counts"] != before
    assert reads[3:] == ["a"]
    assert len(list((tmp_path / "cache").rglob("*"))) == files  # the stale entry has gone


@pytest.mark.parametrize(
    "changes",
    [{"voxel_size": 0.3}, {"features": ["colour"]}, {"up_axis": "y"}, {"classes": [{"name": "a", "codes": [2, 4]}]}],
)
def test_changed_settings_are_noticed(prepare, reads, changes):
    prepare()
    prepare(**changes)
    assert sorted(reads[3:]) == ["a", "b", "c"]


def test_damaged_and_half_written_entries_are_rebuilt(prepare, reads, tmp_path):
    expected = first_samples(prepare())
    first, second = sorted((tmp_path / "cache").rglob(preparation.POINTS_FILE))
    first.write_bytes(first.read_bytes()[:100])
    second.parent.rename(second.parent.with_suffix(".partial"))  # as a kill just before the end leaves it
    for sample, other in zip(first_samples(prepare()), expected, strict=True):
        np.testing.assert_array_equal(sample.xyz, other.xyz)
    assert sorted(reads[3:]) == ["a", "b"]
    assert not list((tmp_path / "cache").rglob("*.partial"))


def test_bad_scene_is_named_and_preparation_resumes_after_it(root, prepare, reads):
    bad = root / "train/z.ply"
    bad.write_bytes((root / "train/a.ply").read_bytes()[:-50])
    with pytest.raises(InputError, match=r"z\.ply"):
        prepare()
    write_cloud(bad, field_scan(600, seed=7))
    prepare()
    assert sorted(reads) == ["a", "b", "c", "z"]


def test_ranks_that_start_together_prepare_each_scene_once(prepare, reads):
    with ThreadPoolExecutor(4) as ranks:
        results = list(ranks.map(lambda _: prepare().statistics, range(4)))
    assert sorted(reads) == ["a", "b", "c"]
    assert all(result == results[0] for result in results)


def test_only_large_data_is_cached_and_never_beside_the_data(root, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    files = sorted(root.rglob("*"))
    setup_for(root).prepare(0)
    assert not (tmp_path / "home").exists()
    monkeypatch.setattr(cache, "_UNCACHED_BYTES", 1000)
    setup_for(root).prepare(0)
    assert len(list((tmp_path / "home/stratformer/v1").rglob(preparation.POINTS_FILE))) == 2
    assert sorted(root.rglob("*")) == files


def test_unusable_cache_folder_names_the_setting(root):
    with pytest.raises(InputError, match=r"data\.cache_dir"):
        setup_for(root, cache_dir=str(root / "train/a.ply/cache")).prepare(0)


def test_cache_cleared_during_a_run_is_explained(prepare, tmp_path):
    train = prepare()
    for path in (tmp_path / "cache").rglob(preparation.POINTS_FILE):
        path.unlink()
    with pytest.raises(InputError, match="cache was cleared"):
        train[SampleKey(0, 0, 0)]


def test_streamed_scene_is_complete_and_a_crop_reads_only_its_part(tmp_path, small_chunks, monkeypatch):
    cloud = field_scan(30_000, side=100, origin=(7e5, 6e6, 0))
    scene, preprocessing = prepared_scene(cloud, tmp_path)
    anchor = cloud.xyz.min(axis=0)
    assert scene.voxels == len(preprocessing.sample_voxels(preprocessing.select(cloud, "scan"), anchor)[0])
    assert len(scene.around(anchor, np.inf)) == len(cloud)

    read, pieces = scene._read, []
    monkeypatch.setattr(scene, "_read", lambda blocks: pieces.append(read(blocks)) or pieces[-1])
    centre = anchor + np.array([40, 55, 0])
    radius = scene.radius_holding(centre, 1000)
    points = scene.around(centre, radius)
    rows = points.attributes["field:serial"][:, 0].astype(int)
    assert sorted(rows) == sorted(cKDTree(cloud.xyz[:, :2]).query_ball_point(centre[:2], radius))
    np.testing.assert_array_equal(points.xyz, cloud.xyz[rows])
    assert 800 < len(points) < 1300
    assert sum(map(len, pieces)) < len(cloud) / 8

    distances = np.linalg.norm(scene.around(centre, radius, 3 * radius).xyz[:, :2] - centre[:2], axis=1)
    assert (distances <= radius).sum() == len(points)
    assert 2.9 * radius < distances.max() <= 3 * radius and len(distances) < 3 * len(points)


def test_dense_scans_keep_every_voxel_but_not_every_point(tmp_path):
    scene, preprocessing = prepared_scene(field_scan(30_000, side=4), tmp_path, voxel_size=1.0)
    points = scene.around(np.zeros(3), np.inf)
    assert len(preprocessing.sample_voxels(points, np.zeros(3))[0]) == scene.voxels
    assert len(points) < 20 * scene.voxels
    assert sum(scene.survey.label_counts) == 30_000


def test_small_val_split_is_used_whole(root):
    chosen = setup_for(root).validation(max_points=600)
    assert chosen.note is None
    assert [scene.num_points for scene in chosen.scenes] == [600]


@pytest.mark.parametrize("cached", [False, True])
def test_large_val_split_gives_a_fixed_capped_compact_sample(root, tmp_path, small_chunks, cached):
    cloud = field_scan(20_000, side=100)
    write_cloud(root / "val/large.laz", cloud)
    settings = {"cache_dir": str(tmp_path / "cache") if cached else None}
    chosen, again = (setup_for(root, **settings).validation(max_points=4000) for _ in range(2))
    assert "2,600 of 20,600 points" in chosen.note
    piece = pickle.loads(pickle.dumps(chosen.scenes[1])).load()
    np.testing.assert_array_equal(piece.xyz, again.scenes[1].load().xyz)
    assert len(piece) == 2000
    assert np.ptp(piece.xyz[:, :2], axis=0).max() < 36  # a tenth of the area, at full density
    np.testing.assert_array_equal(piece.colour(), cloud.colour()[piece.fields["serial"].astype(int)])
