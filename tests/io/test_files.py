import pickle
import struct

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList

from stratformer.errors import InputError
from stratformer.io import WRITABLE_SUFFIXES, PointCloud, copy_cloud, e57, open_cloud, read_cloud, write_cloud
from stratformer.io.sampling import sample_points
from tests.io.clouds import assert_same_points, survey_cloud


def tolerance(suffix):
    return 1e-7 if suffix in (".las", ".laz") else 0


@pytest.mark.parametrize("count", [0, 1, 50])
@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_round_trip(tmp_path, suffix, count):
    cloud, path = survey_cloud(count), tmp_path / f"é [1]{suffix.upper()}"
    write_cloud(path, cloud)
    assert_same_points(pickle.loads(pickle.dumps(open_cloud(path))).read(), cloud, tolerance(suffix))


@pytest.mark.parametrize("source", [".laz", ".ply", ".pcd", ".csv", ".npz"])
@pytest.mark.parametrize("target", [".las", ".ply", ".pcd", ".xyz", ".npy"])
def test_copies_between_formats(tmp_path, source, target):
    cloud = survey_cloud()
    write_cloud(tmp_path / f"in{source}", cloud)
    copy_cloud(
        tmp_path / f"in{source}", tmp_path / f"out{target}", lambda chunk, _: {"twice": chunk.fields["label"] * 2}
    )
    cloud.fields["twice"] = cloud.fields["label"] * 2
    assert_same_points(read_cloud(tmp_path / f"out{target}"), cloud, 1e-7)


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".pcd"])
def test_a_copy_of_several_chunks_keeps_rows_in_order(tmp_path, suffix):
    rows = np.arange(500_010, dtype=np.int32)
    write_cloud(tmp_path / f"in{suffix}", PointCloud(np.stack([rows, rows * 0, rows * 0], axis=1)))
    copy_cloud(tmp_path / f"in{suffix}", tmp_path / f"out{suffix}", {"row": rows})
    copy = read_cloud(tmp_path / f"out{suffix}")
    assert np.array_equal(copy.fields["row"], rows)
    assert np.array_equal(copy.xyz[:, 0].round(), rows)


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".pcd", ".csv"])
def test_colour_scale_is_decided_for_the_file_not_the_chunk(tmp_path, suffix):
    dark_then_bright = np.array([100, 100, 65535, 65535], np.uint16)
    write_cloud(
        tmp_path / f"a{suffix}", PointCloud(np.eye(4, 3), dict.fromkeys(("red", "green", "blue"), dark_then_bright))
    )
    assert [chunk.colour().max() for chunk in open_cloud(tmp_path / f"a{suffix}").chunks(2)] == [0, 1]


def test_kitti_holds_only_what_fits(tmp_path):
    cloud = PointCloud(np.float32([[1.5, -2, 3]] * 5), {"intensity": np.full(5, 0.25, np.float32)})
    write_cloud(tmp_path / "a.bin", cloud)
    assert_same_points(read_cloud(tmp_path / "a.bin"), cloud)
    with pytest.raises(InputError, match="label"):
        write_cloud(tmp_path / "a.bin", survey_cloud())
    np.float32([[1.5, -2, -3, 7, 9]] * 4).tofile(tmp_path / "five.bin")
    with pytest.raises(InputError, match="--columns"):
        read_cloud(tmp_path / "five.bin")
    assert read_cloud(tmp_path / "five.bin", columns="x y z intensity ring").fields["ring"].tolist() == [9] * 4


def test_numpy_layouts(tmp_path):
    xyz = np.random.default_rng(0).random((20, 3))
    np.save(tmp_path / "a.npy", np.column_stack([xyz, xyz * 0 + 200]))
    assert read_cloud(tmp_path / "a.npy").has_colour
    np.savez(tmp_path / "b.npz", coord=xyz, segment=np.arange(20), scale=2.0)
    copy_cloud(tmp_path / "b.npz", tmp_path / "c.npz", {"pred_label": np.ones(20)})
    assert sorted(np.load(tmp_path / "c.npz")) == ["coord", "pred_label", "scale", "segment"]
    np.save(tmp_path / "d.npy", np.array([{"xyz": 1}]))
    with pytest.raises(InputError, match="pickled"):
        read_cloud(tmp_path / "d.npy")


def flagged_las(path, version="1.2", point_format=1):
    las = laspy.create(point_format=point_format, file_version=version)
    las.x = las.y = las.z = np.arange(4.0)
    las.withheld, las.synthetic = [1, 0, 1, 0], [0, 1, 1, 0]
    las.vlrs.append(laspy.VLR("LASF_Projection", 2112, "", b"PROJCS[]\0\0\0"))
    if version == "1.4":
        las.evlrs = VLRList([laspy.VLR("mine", 7, "", b"x" * 70_000)])
    las.write(path)
    return path


def test_setting_the_classification_keeps_flags_and_refuses_codes_that_do_not_fit(tmp_path):
    source = flagged_las(tmp_path / "in.las")
    copy_cloud(source, tmp_path / "out.las", {"classification": np.array([2, 31, 6, 0])})
    las = laspy.read(tmp_path / "out.las")
    assert [list(las[name]) for name in ("classification", "withheld", "synthetic")] == [
        [2, 31, 6, 0],
        [1, 0, 1, 0],
        [0, 1, 1, 0],
    ]
    before = (tmp_path / "out.las").read_bytes()
    with pytest.raises(InputError, match="32 does not fit"):
        copy_cloud(source, tmp_path / "out.las", {"classification": np.array([2, 32, 6, 0])})
    assert (tmp_path / "out.las").read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 2


def test_las_records_and_crs_survive(tmp_path):
    source = flagged_las(tmp_path / "in.las", "1.4", 6)
    copy_cloud(source, tmp_path / "copy.laz", {"pred_label": np.zeros(4, np.int32)})
    assert laspy.read(tmp_path / "copy.laz").evlrs[0].record_data == b"x" * 70_000
    write_cloud(tmp_path / "part.laz", read_cloud(source).select([1, 2]))
    part = laspy.read(tmp_path / "part.laz")
    assert (part.vlrs[0].string, list(part.X)) == ("PROJCS[]", [100, 200])


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply", ".pcd", ".pts", ".npy"])
def test_a_header_that_promises_too_much_is_refused_when_opened(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_cloud(path, survey_cloud())
    data, huge = path.read_bytes(), b"5000000000000"
    if suffix in (".las", ".laz"):
        data = data[:247] + struct.pack("<Q", int(huge)) + data[255:]
    elif suffix == ".npy":
        data = data.replace(b"(50,), }" + b" " * 11, b"(" + huge + b",), }")
    else:
        data = data.replace(b"50\n", huge + b"\n", 2 if suffix == ".pcd" else 1)
    path.write_bytes(data)
    with pytest.raises(InputError, match="promises"):
        open_cloud(path)


def test_laz_chunks_that_promise_too_much_are_refused_when_opened(tmp_path):
    path = tmp_path / "a.laz"
    write_cloud(path, survey_cloud())
    data, header = path.read_bytes(), open_cloud(path).header
    first_layer_size = header["points_start"] + 8 + header["point_size"] + 4
    for position, value in ((247, 51), (first_layer_size, 2**31)):
        path.write_bytes(data[:position] + struct.pack("<I", value) + data[position + 4 :])
        with pytest.raises(InputError, match="promises"):
            open_cloud(path)


def test_a_full_disk_while_compressing_is_an_os_error(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"disk full|too large"):
            write_cloud(tmp_path / "a.laz", survey_cloud(20_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_ascii_coordinates_declared_as_float_keep_their_digits(tmp_path):
    header = "ply\nformat ascii 1.0\nelement vertex 1\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    (tmp_path / "a.ply").write_text(header + "end_header\n650000.123 6860000.456 1.5\n")
    assert read_cloud(tmp_path / "a.ply").xyz.tolist() == [[650000.123, 6860000.456, 1.5]]


def test_mistakes_name_the_file_and_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "a.obj").write_text("v 0 0 0")
    (tmp_path / "a.e57").write_text("ASTM")
    monkeypatch.setattr(e57, "libe57", None)
    for name, message in (("no.ply", "no such file"), ("a.obj", r"\.laz"), ("a.e57", "pye57.*pip install")):
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            read_cloud(tmp_path / name)
    with pytest.raises(InputError, match="non-finite"):
        write_cloud(tmp_path / "a.las", PointCloud(np.full((1, 3), np.nan)))
    with pytest.raises(InputError, match="'name' is not numeric"):
        write_cloud(tmp_path / "a.ply", PointCloud(np.zeros((1, 3)), {"name": ["oak"]}))


def test_samples_are_even_and_leave_out_non_finite_rows(tmp_path, monkeypatch):
    xyz = np.repeat(np.arange(10_000.0)[:, None], 3, axis=1)
    xyz[::100] = np.nan
    write_cloud(tmp_path / "a.ply", PointCloud(xyz))
    reader = open_cloud(tmp_path / "a.ply")
    monkeypatch.setattr(reader, "chunks", lambda: type(reader).chunks(reader, 700))
    sample, rows, finite = sample_points(reader, 1000)
    assert np.array_equal(sample.xyz[:, 0], rows)
    assert (len(sample), finite) == (1000, 9900)
    assert (abs(np.histogram(sample.xyz[:, 0], 4, (0, 10_000))[0] - 250) < 50).all()
