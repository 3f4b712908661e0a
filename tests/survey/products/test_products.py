import csv
import json
import shutil
import subprocess

import numpy as np
import pyproj
import pytest
import rasterio
import shapely

from stratformer.data import ClassMap, Preprocessing
from stratformer.errors import InputError
from stratformer.io import PointCloud, read_cloud, write_cloud
from stratformer.survey.products import Products

CLASSES = ClassMap.from_dict(
    {
        "classes": [
            {"name": "ground", "codes": 2},
            {"name": "vegetation", "codes": [3, 5], "output": 5, "thing": True},
            {"name": "=building", "codes": 6},
            {"name": "low noise", "codes": 7},
        ]
    }
)
PREPROCESSING = Preprocessing(0.5, unit="m")
ORIGIN = np.array([300_000.0, 60_000, 0])
METRES, FEET, FOOT = "EPSG:32118+5703", "EPSG:2263+6360", 1200 / 3937


def ground_at(x, y):
    return 100 + 0.3 * x - 0.1 * y + 0.5 * np.sin(x / 9)


def village(crs=METRES, unit=1.0):
    """80 x 80 m of hillside: a hall on the middle, a hut, two touching trees, a lake, low noise and a speck."""
    x, y = np.random.default_rng(0).uniform(0, 80, (2, 50_000))
    x, y = (axis[(x < 52) | (y < 52)] for axis in (x, y))
    z, label, instance = ground_at(x, y), np.full(len(x), 2), np.full(len(x), -1)
    for roof, level in (((abs(x - 40) < 10) & (abs(y - 40) < 6), 120), (np.hypot(x - 10, y - 10) < 4, 106)):
        z[roof], label[roof] = level, 6
    for number, middle in enumerate((40, 46)):
        crown = (np.hypot(x - middle, y - 15) < 3) & (np.arange(len(x)) % 4 > 0)
        z[crown], label[crown], instance[crown] = z[crown] + 12, 5, number
    z[:40], label[:40], instance[:40] = 50, 7, -1
    label[np.argmin(np.hypot(x - 70, y - 10))] = 6
    fields = {"pred_label": label, "pred_score": np.where(label == 6, 0.75, 0.5), "pred_instance": instance}
    return PointCloud((np.column_stack([x, y, z]) + ORIGIN) / unit, fields, crs=crs)


def deliver(folder, clouds, panoptic=False, **order):
    products, paths = Products(**order), [folder / f"{name}.laz" for name in clouds]
    products.check(CLASSES, PREPROCESSING, panoptic)
    for path, cloud in zip(paths, clouds.values(), strict=True):
        write_cloud(path, cloud)
    made = {path: products.make(path, [*set(paths) - {path}], CLASSES, PREPROCESSING, panoptic) for path in paths}
    if products.objects:
        products.write_objects({path: json.loads(json.dumps(part, allow_nan=False)) for path, part in made.items()})


def quarters(cloud):
    east, north = (cloud.xyz[:, :2] - ORIGIN[:2] >= 40).T
    return {f"{a}{b}": cloud.select((east == a) & (north == b)) for a in (0, 1) for b in (0, 1)}


def cells(path, unit=1.0):
    """The centres in metres from the origin, and the values in metres, by cell."""
    with rasterio.open(path) as raster:
        image = raster.read(1, masked=True).filled(np.nan) * unit
        x, y = np.array(raster.xy(*np.indices(image.shape).reshape(2, -1))) * unit - ORIGIN[:2, None]
    return x, y, image.ravel()


def rows(path):
    return sorted(csv.DictReader(path.read_text("utf-8").splitlines()), key=lambda row: float(row["x"]))


@pytest.mark.parametrize(("crs", "unit"), [(METRES, 1.0), (FEET, FOOT)])
def test_rasters_and_heights_are_right_in_the_files_own_unit(tmp_path, crs, unit):
    deliver(tmp_path, {"a": village(crs, unit)}, terrain=True, surface=True, canopy=True, height_above_ground=True)
    x, y, terrain = cells(tmp_path / "a.dtm.tif", unit)
    land, open_land = (np.minimum(x, y) < 51) & (np.minimum(x, y) > 1) & (np.maximum(x, y) < 79), x < 5
    assert abs(terrain - ground_at(x, y))[land].max() < 0.25  # under the hall
    assert abs(terrain - ground_at(x, y))[land & open_land].max() < 0.02
    assert np.isnan(terrain[np.minimum(x, y) > 59]).all()
    hall, tree = (abs(x - 40) < 8) & (abs(y - 40) < 4), np.hypot(x - 40, y - 15) < 1.5
    surface, canopy = (cells(tmp_path / f"a.{kind}.tif", unit)[2] for kind in ("dsm", "chm"))
    np.testing.assert_allclose(surface[hall], 120, atol=0.01)
    np.testing.assert_allclose(canopy[tree], 12, atol=0.3)
    assert not canopy[hall | open_land].any()
    cloud = read_cloud(tmp_path / "a.laz")
    xyz = cloud.xyz * unit - ORIGIN
    assert np.quantile(abs(cloud.fields["height_above_ground"] * unit - xyz[:, 2] + ground_at(*xyz.T[:2])), 0.99) < 0.2
    with rasterio.open(tmp_path / "a.dtm.tif") as raster:
        assert pyproj.CRS(raster.crs.to_wkt()).equals(crs)
        assert raster.res == (round(1 / unit),) * 2
        assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"


def test_a_tile_cut_in_four_gives_the_same_terrain_and_buildings(tmp_path):
    for name, clouds in (("whole", {"a": village()}), ("cut", quarters(village()))):
        deliver(tmp_path / name, clouds, terrain=True, objects=tmp_path / f"{name}.csv")
    whole = cells(tmp_path / "whole/a.dtm.tif")
    cut = np.concatenate([cells(path) for path in (tmp_path / "cut").glob("*.tif")], axis=1)
    at = {(x, y): z for x, y, z in zip(*cut, strict=True)}
    assert len(at) == cut.shape[1]
    np.testing.assert_allclose([at.get(place, np.nan) for place in zip(*whole[:2], strict=True)], whole[2], atol=1e-3)
    for hut, hall in (rows(tmp_path / "whole.csv"), rows(tmp_path / "cut.csv")):
        assert float(hut["area"]) == pytest.approx(np.pi * 16, rel=0.1)
        assert float(hall["area"]) == pytest.approx(240, rel=0.03)
        assert float(hall["height"]) == pytest.approx(120 - ground_at(30, 46), abs=0.4)
        assert shapely.from_wkt(hall["outline"]).geom_type == "Polygon"
        assert (hall["class"], hall["score"], hall["crs"]) == ("'=building", "0.75", "EPSG:32118")
    assert hall["files"].count(".laz") == 4
    assert hall["points"] == rows(tmp_path / "whole.csv")[1]["points"]


def test_an_instance_across_two_files_is_one_row_and_its_neighbour_another(tmp_path):
    cloud = village()
    deliver(tmp_path, quarters(cloud), panoptic=True, objects=tmp_path / "trees.csv")
    expected = np.bincount(cloud.fields["pred_instance"] + 1)[1:].tolist()
    assert [int(row["points"]) for row in rows(tmp_path / "trees.csv")] == expected


def test_files_that_are_no_neighbours_share_no_object(tmp_path):
    products = Products(objects=tmp_path / "all.csv")
    write_cloud(tmp_path / "a.laz", village())
    part = products.make(tmp_path / "a.laz", [], CLASSES, PREPROCESSING, False)
    assert products.write_objects({tmp_path / "a.laz": part, tmp_path / "next_year.laz": part}) == 4


def test_geojson_is_in_longitude_and_latitude(tmp_path):
    deliver(tmp_path, {"a": village(FEET, FOOT)}, objects=tmp_path / "a.geojson")
    features = json.loads((tmp_path / "a.geojson").read_text("utf-8"))["features"]
    hall = max(features, key=lambda feature: feature["properties"]["area"])
    outline = shapely.geometry.shape(hall["geometry"])
    expected = pyproj.Transformer.from_crs(32118, 4326, always_xy=True).transform(*ORIGIN[:2] + 40)
    assert outline.centroid.coords[0] == pytest.approx(expected, abs=3e-6)
    assert outline.exterior.is_ccw
    assert hall["properties"]["area"] * FOOT**2 == pytest.approx(240, rel=0.03)
    for crs in (None, 'LOCAL_CS["site",UNIT["metre",1]]'):
        with pytest.raises(InputError, match=r"b\.laz has no CRS"):
            deliver(tmp_path, {"b": village(crs)}, objects=tmp_path / "b.geojson")


@pytest.mark.skipif(not shutil.which("ogrinfo"), reason="needs GDAL's programs")
@pytest.mark.parametrize(("crs", "unit", "code"), [(METRES, 1.0, 32118), (FEET, FOOT, 2263)])
def test_gdal_reads_every_product(tmp_path, crs, unit, code):
    pytest.importorskip("fudgeo")

    def info(*command):
        result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
        assert not result.stderr
        return result.stdout

    for name in ("a.gpkg", "a.geojson", "a.csv"):
        deliver(tmp_path, {"a": village(crs, unit)}, terrain=True, surface=True, canopy=True, objects=tmp_path / name)
        assert "Feature Count: 2" in info("ogrinfo", "-so", "-al", name)
    assert f'ID["EPSG",{code}]' in info("ogrinfo", "-so", "-al", "a.gpkg")
    for kind in ("dtm", "dsm", "chm"):
        raster = json.loads(info("gdalinfo", "-json", f"a.{kind}.tif"))
        assert pyproj.CRS(raster["coordinateSystem"]["wkt"]).to_2d().to_epsg() == code
        assert raster["metadata"]["IMAGE_STRUCTURE"]["LAYOUT"] == "COG" and raster["bands"][0]["noDataValue"] == -9999


@pytest.mark.parametrize("label", [-1, 5])
def test_a_tile_without_ground_or_objects_gives_empty_products(tmp_path, label):
    cloud = village().select(slice(100, 103))
    cloud.fields["pred_label"][:] = label
    deliver(tmp_path, {"a": cloud}, terrain=True, canopy=True, height_above_ground=True, objects=tmp_path / "a.csv")
    assert np.isnan(cells(tmp_path / "a.dtm.tif")[2]).all()
    assert rows(tmp_path / "a.csv") == []


@pytest.mark.parametrize(
    ("order", "names", "message"),
    [
        ({"terrain": True}, ["wall", "door", "table"], "class called ground"),
        ({"canopy": True}, ["ground", "street", "non-vegetation", "no_trees"], "class of vegetation"),
        ({"objects": "a.csv"}, ["ground", "car"], "--object-classes and some of ground, car"),
        ({"objects": "a.csv", "object_classes": ["cat"]}, ["ground", "car"], "'cat' is none of"),
        ({"objects": "a.shp"}, ["building"], r"must end in \.csv"),
        ({"cell": 2}, ["ground"], "--cell is for rasters"),
    ],
)
def test_an_order_that_cannot_be_met_is_refused(order, names, message):
    with pytest.raises(InputError, match=message):
        Products(**order).check(ClassMap.from_dict({"classes": names}), PREPROCESSING, False)


def test_a_raster_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="larger --cell"):
        deliver(tmp_path, {"a": village()}, terrain=True, cell=0.001)
