"""PLY, PCD and .bin against their specifications, colour in each format, and the limits."""

import tracemalloc

import laspy
import numpy as np
import plyfile
import pytest

from stratformer.errors import InputError
from stratformer.io import PointCloud, copy_cloud, open_cloud, read_cloud, write_cloud

CHANNELS = ("red", "green", "blue")


def ply(count, names="xyz"):
    properties = "".join(f"property float {name}\n" for name in names)
    return f"ply\nformat ascii 1.0\nelement vertex {count}\n{properties}end_header\n"


def pcd(width, height=1, names="xyz"):
    types = "".join(f"{key} {' '.join(value * len(names))}\n" for key, value in (("SIZE", "4"), ("TYPE", "F")))
    return f"FIELDS {' '.join(names)}\n{types}WIDTH {width}\nHEIGHT {height}\nDATA ascii\n"


def written(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize("word", ["-1.#IND", "1.#QNAN0", "-1.#INF00", "-nan(ind)"])
@pytest.mark.parametrize(("name", "header"), [("a.ply", ply(2)), ("a.pcd", pcd(2)), ("a.xyz", "")])
def test_what_windows_prints_for_nan_is_not_finite(tmp_path, name, header, word):
    xyz = read_cloud(written(tmp_path / name, f"{header}1.5 2 3\n4 5 {word}\n")).xyz
    assert np.isfinite(xyz).tolist() == [[True] * 3, [True, True, False]]


@pytest.mark.parametrize("row", ["1 2 999 3 4", "1 2 3 4"])
def test_pcd_padding_is_skipped_whether_the_rows_hold_it_or_not(tmp_path, row):
    cloud = read_cloud(written(tmp_path / "a.pcd", pcd(1, names="xy_zi") + row))
    assert (cloud.xyz.tolist(), dict(cloud.fields)) == ([[1, 2, 3]], {"i": 4})


@pytest.mark.filterwarnings("ignore:.*the grid")
@pytest.mark.parametrize(
    ("name", "header", "zeros", "finite"),
    [("a.pcd", pcd(10, 2), 2, 18), ("a.pcd", pcd(10, 2), 1, 20), ("a.ply", ply(20), 9, 11), ("a.pts", "20\n", 9, 11)],
)
def test_filler_rows_are_not_finite_and_a_copy_keeps_them(tmp_path, name, header, zeros, finite):
    source = written(tmp_path / name, header + "0 0 0\n" * zeros + "1.5 2 3\n" * (20 - zeros))
    assert sum(np.isfinite(chunk.xyz).all() for chunk in open_cloud(source).chunks(1)) == finite
    copy_cloud(source, tmp_path / "b.npz", lambda chunk, _: {"seen": np.isfinite(chunk.xyz[:, 0])})
    copy = np.load(tmp_path / "b.npz")
    assert (not copy["xyz"][:zeros].any(), copy["seen"].sum()) == (True, finite)


@pytest.mark.parametrize("rest", [[], [255, 31], [255, 255, 255], [1, 1, 1], [1, 255, 255, 255]])
def test_a_bin_file_of_another_width_is_doubted(tmp_path, rest):
    table = np.float32(np.random.default_rng(0).random((1000, 3 + len(rest))) * [4, 4, 3, *rest])
    table.tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=r"doubtful.*--columns"):
        read_cloud(tmp_path / "a.bin")
    assert np.array_equal(read_cloud(tmp_path / "a.bin", columns=list("xyzabcd")[: table.shape[1]]).xyz, table[:, :3])


@pytest.mark.parametrize("rows", [15, 120, 6720])
def test_true_kitti_files_are_not_doubted(tmp_path, rows):
    rng = np.random.default_rng(rows)
    rings = np.column_stack([rng.random((rows, 2)), np.arange(rows) % 3, rng.random(rows)])
    for table in (rng.random((rows, 4)), rng.random((rows, 4)) * [40, 40, 3, 1], rings):
        np.float32(table).tofile(tmp_path / "a.bin")
        assert len(read_cloud(tmp_path / "a.bin")) == rows


def test_an_ascii_ply_copy_keeps_its_values_as_typed(tmp_path):
    source = written(tmp_path / "a.ply", ply(1, ["time", "old", *"xyz"]) + "1234567.891 7 1.50 2 -1.#IND\n")
    copy_cloud(source, source, {"old": np.uint8([8]), "new": np.float32([0.1])})
    assert source.read_text().endswith("end_header\n1.50 2 -1.#IND 1234567.891 8 0.1\n")


def test_a_splat_has_colour(tmp_path):
    source = written(tmp_path / "a.ply", ply(1, [*"xyz", "f_dc_0", "f_dc_1", "f_dc_2"]) + "1 2 3 -9 1 9\n")
    copy_cloud(source, tmp_path / "b.laz")
    for cloud in map(read_cloud, (source, tmp_path / "b.laz")):
        np.testing.assert_allclose(cloud.colour(), [[0, 0.7820948, 1]], atol=1 / 255)
        assert cloud.fields["f_dc_2"] == 9


@pytest.mark.parametrize(
    ("levels", "is_finer"),
    [
        (np.uint8([51, 255]), False),
        (np.uint16([51 * 256, 65535]), False),
        (np.uint16([13100, 65535]), True),
        ([0.2, 1], False),
    ],
)
def test_each_format_gets_the_colour_that_its_readers_expect(tmp_path, levels, is_finer):
    np.savez(tmp_path / "a.npz", xyz=np.eye(2, 3), **dict.fromkeys(CHANNELS, levels))
    for suffix in (".las", ".ply", ".pcd"):
        copy_cloud(tmp_path / "a.npz", tmp_path / f"b{suffix}")
    las, vertex = laspy.read(tmp_path / "b.las"), plyfile.PlyData.read(tmp_path / "b.ply")["vertex"].data
    assert ((las.red >> 8).tolist(), list(las.return_number), list(las.number_of_returns)) == (
        [51, 255],
        [1, 1],
        [1, 1],
    )
    assert (vertex["red"].dtype, vertex["red"].tolist()) == (np.uint8, [51, 255])
    fields = read_cloud(tmp_path / "b.pcd").fields
    assert fields["rgb"].view(np.uint32).tolist() == [0x333333, 0xFFFFFF]
    assert ("stored_red" in fields, "stored_red" in vertex.dtype.names) == (is_finer, is_finer)
    assert not is_finer or fields["stored_blue"].tolist() == vertex["stored_blue"].tolist() == list(levels)


def test_a_field_that_fits_las_only_in_its_first_chunk_is_kept_whole(tmp_path):
    intensity = np.append(np.ones(500_000), 0.5)
    write_cloud(tmp_path / "a.las", PointCloud(np.ones((len(intensity), 3)), {"intensity": intensity}))
    assert np.array_equal(read_cloud(tmp_path / "a.las").fields["intensity"], intensity)


@pytest.mark.parametrize(
    ("name", "start", "unit", "times"),
    [
        ("a.csv", "x,y,z\n1,2,3\n", "1", 3_000_000),
        ("a.xyz", "", "1.5 ", 5000),
        ("a.ply", ply(1), "1", 3_000_000),
        ("a.ply", "ply\nformat ascii 1.0\n", "comment more\n", 100_000),
        ("a.ply", ply(0, [f"f{index}" for index in range(5000)]), "", 0),
        ("a.pcd", pcd(0, names=[f"f{index}" for index in range(5000)]), "", 0),
    ],
    ids=["text line", "text fields", "ply line", "ply header", "ply fields", "pcd fields"],
)
def test_past_a_limit_a_file_is_refused(tmp_path, name, start, unit, times):
    with pytest.raises(InputError, match=r"limit (of|is) \d"):
        open_cloud(written(tmp_path / name, start + unit * times))


@pytest.mark.parametrize(("name", "header"), [("a.xyz", lambda _: ""), ("a.ply", ply), ("a.pcd", pcd)])
def test_an_open_text_file_holds_no_points_in_memory(tmp_path, name, header):
    def held(rows):
        path = written(tmp_path / name, header(rows) + "1.5 2.5 3.5\n" * rows)
        tracemalloc.start()
        reader = open_cloud(path)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert reader.num_points == rows
        return size

    held(10)  # loads the libraries
    assert held(30_000) < 8 * 30_000  # a third of the coordinates
