"""Real files from many programs, against figures and libraries that are independent of these readers."""

import csv

import laspy
import numpy as np
import plyfile
import pytest

from stratformer.errors import InputError
from stratformer.io import WRITABLE_SUFFIXES, PointCloud, copy_cloud, open_cloud, read_cloud
from tests.io.clouds import assert_same_points


@pytest.fixture
def samples(shared):
    return shared / "data" / "formats"


@pytest.fixture
def manifest(samples):
    with (samples / "MANIFEST.tsv").open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream, delimiter="\t"))


def test_counts_and_boxes_match_the_manifest(samples, manifest):
    for row in manifest:
        reader = open_cloud(samples / row["file"])
        cloud = reader.read()
        finite = cloud.xyz[np.isfinite(cloud.xyz).all(axis=1)]
        assert (len(finite), len(cloud)) == (int(row["finite_points"]), reader.num_points), row["file"]
        if len(finite):
            box = np.array([row["bbox_min"].split(), row["bbox_max"].split()], float)
            np.testing.assert_allclose([finite.min(0), finite.max(0)], box, rtol=1e-9, atol=1e-5, err_msg=row["file"])
        assert_same_points(PointCloud.concatenate(reader.chunks(len(cloud) // 3 + 1)), cloud)


@pytest.mark.filterwarnings("ignore:.*cannot hold")
def test_a_labelled_copy_keeps_every_row_and_field(samples, manifest, tmp_path):
    for row in manifest:
        source = samples / row["file"]
        output = tmp_path / f"out{source.suffix if source.suffix in WRITABLE_SUFFIXES else '.ply'}"
        cloud = read_cloud(source)
        labels = np.arange(len(cloud), dtype=np.int32) - 1
        copy_cloud(source, output, {"pred_label": labels * 0, "pred_instance": labels})
        copy_cloud(output, output, {"pred_label": labels}, remove=["pred_instance"])
        copy = read_cloud(output)
        if source.name == "two_scans_different_fields.e57":  # PLY's 8 bits cannot say that a row has no colour
            assert copy.missing("colour").tolist() == cloud.missing("colour").tolist() == [True, False]
            continue
        assert_same_points(copy, cloud.with_fields({**cloud.fields, "pred_label": labels}))
        assert len(copy.fields) == len(cloud.fields) + 1, row["file"]


def records_of(las):
    stale = ("laszip encoded", "copc")
    records = [vlr for vlr in [*las.vlrs, *(las.evlrs or [])] if vlr.user_id not in stale]
    return [(vlr.user_id, vlr.record_id, vlr.record_data_bytes()) for vlr in records if vlr.record_id != 4]


def test_las_copies_keep_stored_values_and_records(samples, tmp_path):
    for source in samples.glob("*.la[sz]"):
        before = laspy.read(source)
        output = tmp_path / f"out{source.suffix}"
        copy_cloud(source, output, {"pred_score": np.ones(len(before), np.float32)})
        after = laspy.read(output)
        size = before.header.point_format.size
        stored = [las.points.array.view(("u1", las.header.point_format.size))[:, :size] for las in (before, after)]
        assert np.array_equal(*stored), source.name
        assert [*after.header.scales, *after.header.offsets] == [*before.header.scales, *before.header.offsets]
        assert records_of(after) == records_of(before), source.name
        assert "copc" not in [vlr.user_id for vlr in [*after.vlrs, *(after.evlrs or [])]]
        assert (after["pred_score"] == 1).all()


def test_ply_copies_keep_faces_and_comments(samples, tmp_path):
    for source in samples.glob("*.ply"):
        before = plyfile.PlyData.read(source)
        copy_cloud(source, tmp_path / "out.ply", {"pred_label": np.zeros(before["vertex"].count, np.int32)})
        after = plyfile.PlyData.read(tmp_path / "out.ply", mmap=False)
        assert (after.comments, after.obj_info) == (before.comments, before.obj_info)
        for element in before:
            for name in element.data.dtype.names:
                assert all(map(np.array_equal, after[element.name][name], element[name])), (source.name, name)


def test_posed_scans_land_on_the_points_they_were_made_from(samples):
    posed, original = read_cloud(samples / "two_scans_posed.e57"), read_cloud(samples / "v14_pf7.las")
    np.testing.assert_allclose(np.sort(posed.xyz, axis=0), np.sort(original.xyz, axis=0), rtol=0, atol=1e-4)


def test_one_cloud_has_one_colour_in_three_formats(samples):
    names = ("le_scalar_fields.ply", "cloudcompare_header.txt", "binary_uppercase_fields.pcd")
    first, *others = (read_cloud(samples / name).colour() for name in names)
    for colour in others:
        np.testing.assert_array_equal(colour, first)


def test_files_cut_in_half_are_refused_when_opened(samples, tmp_path):
    for source in samples.iterdir():
        if source.suffix in (".las", ".laz", ".ply", ".pcd", ".e57", ".pts") and "binary_rgb_float" not in source.name:
            cut = tmp_path / source.name
            cut.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
            with pytest.raises(InputError, match=source.name):
                open_cloud(cut)


def test_waveforms_that_compression_would_damage_are_refused(samples, tmp_path):
    with pytest.raises(InputError, match=r"Write \.las"):
        copy_cloud(samples / "v14_pf9.las", tmp_path / "out.laz")


def test_a_change_of_format_says_what_it_leaves_behind(samples, tmp_path):
    with pytest.warns(UserWarning, match="face"):
        copy_cloud(samples / "be_mesh.ply", tmp_path / "out.laz")
    with pytest.warns(UserWarning, match="reference system"):
        copy_cloud(samples / "v14_pf7.las", tmp_path / "out.ply")
