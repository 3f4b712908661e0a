import struct

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.vlrlist import VLRList

from stratformer.errors import InputError
from stratformer.io import copy_cloud, open_cloud, read_cloud, write_cloud

US_FOOT = 1200 / 3937
LABELS = {"pred_label": np.arange(4, dtype=np.int32)}


def descriptor(name, kind, options=0, no_data=b"", scale=b""):
    return struct.pack("<2xBB32s4x24s48x24s56x", kind, options, name, no_data, scale)


def described(*descriptors):
    return laspy.VLR("LASF_Spek", 4, "", b"".join(descriptors))  # laspy would rewrite it under its true id


def las_file(path, extra=(), vlrs=(), evlrs=(), point_format=6, version="1.4", count=4, patch=None):
    """`extra` holds the columns that follow the standard ones; only `vlrs` and `evlrs` describe them."""
    las = laspy.create(point_format=point_format, file_version=version)
    las.add_extra_dims([laspy.ExtraBytesParams(f"column{at}", values.dtype) for at, values in enumerate(extra)])
    las.x = las.y = las.z = np.random.default_rng(0).integers(1, 9000, count)
    las.return_number[:], las.intensity[:] = 1, 9
    for at, values in enumerate(extra):
        las[f"column{at}"] = values
    las.vlrs[:] = vlrs
    las.evlrs = VLRList(evlrs) if evlrs else None
    las.write(path)
    data = bytearray(path.read_bytes().replace(b"LASF_Spek", b"LASF_Spec"))
    for at, value in (patch or {}).items():
        data[at : at + len(value)] = value
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_extra_bytes_of_every_kind_are_read_and_copied(tmp_path, suffix):
    values = np.array([1, 2, 3, 2**31 - 1], np.int32)
    vlrs = [
        described(descriptor(b"H\xf6he", 6, 8, scale=struct.pack("<d", 0.5))),
        described(descriptor(b"blob", 0, 8), descriptor(b"intensity", 6)),
    ]
    evlrs = [described(descriptor(b"tree", 6, 1, struct.pack("<q", 2**31 - 1)))]
    source = las_file(tmp_path / f"a{suffix}", [values, values.astype("i8"), values + 0, values], vlrs, evlrs)
    copy_cloud(source, tmp_path / "b.las", LABELS)
    assert b"H\xf6he" in (tmp_path / "b.las").read_bytes()
    for cloud in map(read_cloud, (source, tmp_path / "b.las")):
        assert cloud.fields["Höhe"].tolist() == (values / 2).tolist()
        assert cloud.fields["blob"].tobytes() == values.astype("<i8").tobytes()
        assert cloud.fields["intensity"].tolist() == [9] * 4
        assert cloud.fields["extra_intensity"].tolist() == cloud.fields["tree"].tolist() == values.tolist()
        assert cloud.missing("tree").tolist() == [False, False, False, True]
    assert cloud.fields["pred_label"].tolist() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*but for a comment")
@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".npz"])
def test_the_crs_and_no_data_survive_another_format(tmp_path, suffix):
    wkt = laspy.VLR("LASF_Projection", 2112, "", pyproj.CRS(6557).to_wkt().encode())
    vlrs = [wkt, described(descriptor(b"tree", 3, 1, struct.pack("<Q", 7)))]
    copy_cloud(las_file(tmp_path / "a.las", [np.uint16([5, 6, 7, 7])], vlrs), tmp_path / f"b{suffix}")
    copy_cloud(tmp_path / f"b{suffix}", tmp_path / "c.laz")
    header = laspy.read(tmp_path / "c.laz").header
    assert header.parse_crs().to_epsg() == 6557
    assert header.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs[0].no_data.tolist() == [7]


def geo_keys(keys):
    entries = [1, 1, 0, len(keys), *(part for key, value in keys.items() for part in (key, 0, 1, value))]
    return laspy.VLR("LASF_Projection", 34735, "", np.array(entries, "<u2").tobytes())


@pytest.mark.parametrize(
    ("crs", "units"),
    [
        ("EPSG:2154+6360", (1, US_FOOT, "projected")),
        ("EPSG:2263", (US_FOOT, US_FOOT, "projected")),
        ("EPSG:4978", (1, 1, "geocentric")),
        ("EPSG:4807", (0.9, 1, "geographic")),
        ({1024: 1, 3072: 26995, 3076: 9003}, (US_FOOT, US_FOOT, "projected")),
        ({1024: 1, 3072: 32767, 2048: 4269, 3076: 9002, 4099: 9001}, (0.3048, 1, "projected")),
        ({3072: 26915, 4096: 5703, 4099: 9003}, (1, US_FOOT, "projected")),
        ({3072: 26915, 4096: 6360}, (1, US_FOOT, "projected")),
        ({1024: 2, 2048: 4326, 4096: 5030, 4099: 9002}, (1, 0.3048, "geographic")),
        ({1024: 3}, (1, 1, "geocentric")),
        ({1024: 1, 2048: 4269}, None),
    ],
)
def test_units_come_from_wkt_or_geotiff_keys(tmp_path, crs, units):
    is_wkt = isinstance(crs, str)
    record = laspy.VLR("LASF_Projection", 2112, "", pyproj.CRS(crs).to_wkt().encode()) if is_wkt else geo_keys(crs)
    path = las_file(tmp_path / "a.las", evlrs=[record]) if is_wkt else las_file(tmp_path / "a.las", vlrs=[record])
    assert read_cloud(path).units == (units and pytest.approx(units))


def test_a_projection_without_a_code_is_read_from_its_keys(tmp_path):
    short = {1024: 1, 2048: 4326, 3072: 32767, 3074: 32767, 3075: 1, 3076: 9001}
    doubles = {3080: 15, 3081: 0, 3082: 500_000, 3083: 0, 3092: 0.9996}
    entries = [(1, 1, 0, 11), *((key, 0, 1, value) for key, value in short.items())]
    entries += [(key, 34736, 1, index) for index, key in enumerate(doubles)]
    arrays = {34735: np.array(entries, "<u2"), 34736: np.array([*doubles.values()], "<f8")}
    records = [laspy.VLR("LASF_Projection", number, "", array.tobytes()) for number, array in arrays.items()]
    crs = read_cloud(las_file(tmp_path / "a.las", vlrs=records)).crs
    assert pyproj.Transformer.from_crs(crs, 32633).transform(4e5, 5e6) == pytest.approx((4e5, 5e6))


def test_legacy_counts_and_record_ids_are_read_and_kept(tmp_path):
    only_legacy = {107: struct.pack("<I", 4), 247: bytes(8), 377: b"Soci\xe9t\xe9_16_chars"}
    source = las_file(tmp_path / "a.las", vlrs=[laspy.VLR("id", 1, "", b"data")], point_format=1, patch=only_legacy)
    copy_cloud(source, tmp_path / "b.las", LABELS)
    data = (tmp_path / "b.las").read_bytes()
    assert struct.unpack_from("<3I", data, 107) == (4, 4, 0)
    assert struct.unpack_from("<2Q", data, 247) == (4, 4)
    assert data[375:433] == source.read_bytes()[375:433]


@pytest.mark.filterwarnings("ignore:.*goes on")
@pytest.mark.parametrize("listed", [0, 497])
@pytest.mark.parametrize("name", ["1.las", "1.laz", "6.laz", "1.ply", "1.pcd"])
def test_a_file_with_points_beyond_its_count_is_not_copied(tmp_path, name, listed):
    path = tmp_path / name
    if name[1:] in (".ply", ".pcd"):
        write_cloud(path, read_cloud(las_file(tmp_path / "whole.las", count=500)))
        path.write_bytes(path.read_bytes().replace(b" 500\n", b" %d\n" % listed))
    else:
        whole = las_file(tmp_path / f"whole{name}", point_format=int(name[0]), count=500)
        copy_cloud(whole, tmp_path / "fine.las")
        las_file(path, point_format=int(name[0]), count=500, patch={247: struct.pack("<Q", listed)})
    with pytest.raises(InputError, match=f"goes on after the {listed} points"):
        copy_cloud(path, path)


def test_a_copy_has_its_waveform_file_and_replaces_no_other(tmp_path):
    source = las_file(tmp_path / "a.las", point_format=4, version="1.3", patch={6: b"\4"})
    source.with_suffix(".wdp").write_bytes(b"waves")
    copy_cloud(source, tmp_path / "out" / "b.laz", LABELS)
    assert (tmp_path / "out" / "b.wdp").read_bytes() == b"waves"
    (tmp_path / "c.wdp").write_bytes(b"others")
    with pytest.raises(InputError, match=r"would replace .*c\.wdp"):
        copy_cloud(source, tmp_path / "c.las")


def test_plain_laz_never_gets_the_name_of_copc(tmp_path):
    with pytest.raises(InputError, match="not COPC"):
        copy_cloud(las_file(tmp_path / "a.las"), tmp_path / "b.COPC.laz")


def test_the_points_decide_over_a_stale_box(tmp_path):
    source = las_file(tmp_path / "a.las", patch={179: struct.pack("<2d", 6e6, 5e6)})
    with pytest.warns(UserWarning, match=r"a\.las is wrong"):
        assert open_cloud(source).bounds()[1, 0] == laspy.read(source).x.max()


def test_laz_on_several_cores_equals_laz_on_one(tmp_path, monkeypatch):
    source = las_file(tmp_path / "a.laz", point_format=1, count=120_000)
    for threads in ("1", "2"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        copy_cloud(source, tmp_path / f"{threads}.laz", note="by us")
    assert (tmp_path / "1.laz").read_bytes() == (tmp_path / "2.laz").read_bytes()
    assert laspy.read(tmp_path / "2.laz").points == laspy.read(source).points
    assert open_cloud(tmp_path / "2.laz").note == "by us"
