import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stratformer.data import ClassMap, Preprocessing
from stratformer.data.samples import collate
from stratformer.errors import InputError
from stratformer.io import PointCloud
from tests.data.helpers import field_scan


def network_input(preprocessing, cloud, classes=None):
    points = preprocessing.select(cloud, "scan", classes)
    anchor, _ = points.bounds()
    return preprocessing.voxelise(preprocessing.add_heights(points, anchor), anchor)


def heights(xyz, feature, voxel_size=0.25, anchor=None):
    preprocessing = Preprocessing(voxel_size, (feature,))
    points = preprocessing.select(PointCloud(xyz), "scan")
    return preprocessing.add_heights(points, xyz.min(axis=0) if anchor is None else anchor).attributes[feature][:, 0]


def plane(slope=0.0, side=30):
    x, y = np.mgrid[0:side:0.25, 0:side:0.25].reshape(2, -1)
    return np.column_stack([x, y, slope * x])


@settings(max_examples=10, deadline=None)
@given(st.tuples(*[st.floats(-7e6, 7e6)] * 3))
def test_input_does_not_depend_on_the_origin(origin):
    preprocessing = Preprocessing(0.25, ("colour", "xyz", "height:2", "relief:3", "shape:8"))
    expected, expected_map = network_input(preprocessing, field_scan())
    sample, voxel_of_point = network_input(preprocessing, field_scan(origin=origin))
    np.testing.assert_array_equal(voxel_of_point, expected_map)
    np.testing.assert_array_equal(sample.xyz, expected.xyz)
    np.testing.assert_array_equal(sample.features, expected.features)


def test_every_point_lies_in_the_voxel_of_its_representative():
    cloud = field_scan(origin=(7e5, 6e6, 100))
    sample, voxel_of_point = network_input(Preprocessing(0.5), cloud)
    assert len(sample) < len(cloud)
    assert sample.xyz.min(axis=0).tolist() == [0, 0, 0]
    assert np.abs(sample.xyz[voxel_of_point] + sample.grid_offset + cloud.xyz.min(axis=0) - cloud.xyz).max() < 0.5


def test_picks_visit_every_point_of_every_voxel():
    preprocessing = Preprocessing(1.0)
    points = preprocessing.select(field_scan(), "scan")
    first, voxel_of_point = preprocessing.sample_voxels(points, np.zeros(3))
    picks = [preprocessing.sample_voxels(points, np.zeros(3), k)[0] for k in range(np.bincount(voxel_of_point).max())]
    assert all((voxel_of_point[rows] == np.arange(len(first))).all() for rows in picks)
    assert len(np.unique(picks)) == len(points)


def test_unusable_rows_are_left_out_and_the_rest_keep_their_numbers():
    xyz = np.arange(21.0).reshape(7, 3)
    xyz[1, 2] = np.nan
    fields = {
        "withheld": np.arange(7) == 2,
        "Classification": np.array([2, 2, 2, 7, 18, 2, 2]),
        "gain": np.array([0, 0, 0, 0, 0, np.inf, 0]),
    }
    points = Preprocessing(1.0, ("field:gain",)).select(PointCloud(xyz, fields), "scan", first_row=100)
    assert points.rows.tolist() == [100, 106]


def test_features_come_in_the_listed_order_and_ranges():
    fields = {
        "red": np.uint8([255, 0]),
        "green": np.uint8([0, 0]),
        "blue": np.uint8([0, 255]),
        "return_number": np.uint8([1, 4]),
        "number_of_returns": np.uint8([2, 4]),
    }
    preprocessing = Preprocessing(0.1, ("signed_colour", "xyz", "returns", "constant", "colour"))
    sample, _ = network_input(preprocessing, PointCloud(np.array([[5.0, 5, 5], [6, 7, 8]]), fields))
    expected = [[1, -1, -1, 0, 0, 0, 1, 0, 0.5, 1, 1, 0, 0], [-1, -1, 1, 1, 2, 3, 0, 1, 0.25, 1, 0, 0, 1]]
    np.testing.assert_allclose(sample.features, expected)
    assert preprocessing.in_channels == sample.features.shape[1]


def test_intensity_ignores_the_sensors_scale_and_offset():
    cloud, preprocessing = field_scan(), Preprocessing(0.25, ("intensity",))
    raw = np.random.default_rng(0).integers(0, 1500, len(cloud))
    dim, bright = (network_input(preprocessing, cloud.with_fields({"intensity": i}))[0] for i in (raw, raw * 40 - 2048))
    np.testing.assert_allclose(dim.features, bright.features, atol=1e-5)
    assert dim.features.std() > 0.5
    assert not network_input(preprocessing, cloud.with_fields({"intensity": raw * 0}))[0].features.any()


def test_normals_of_a_plane_point_upward():
    sample, _ = network_input(Preprocessing(0.2, ("normals",)), PointCloud(plane(slope=0.75, side=4)))
    np.testing.assert_allclose(sample.features, np.tile([-0.6, 0, 0.8], (len(sample), 1)), atol=1e-4)


@pytest.mark.parametrize(
    ("up_axis", "up"), [("-y", (0, -1, 0)), ("x", (1, 0, 0)), ("-z", (0, 0, -1)), ([0, -3, -4], (0, -0.6, -0.8))]
)
def test_up_axis_becomes_z_without_mirroring(up_axis, up):
    preprocessing = Preprocessing(1.0, up_axis=up_axis)
    np.testing.assert_allclose(preprocessing.select(PointCloud([up]), "scan").xyz, [[0, 0, 1]], atol=1e-12)
    assert np.linalg.det(preprocessing.rotation) == pytest.approx(1)
    assert Preprocessing.from_dict(preprocessing.to_dict()) == preprocessing


def test_instances_are_numbered_per_sample_and_only_on_things():
    classes = ClassMap.from_dict({"classes": ["floor", {"name": "a", "thing": True}, {"name": "b", "thing": True}]})
    fields = {
        "label": np.array([0, 1, 1, 2, 2]),
        "object": np.array([5, 70, 70, 70, np.nan]),
        "part": np.arange(5) // 2 * 9,
    }
    preprocessing = Preprocessing(0.1, instance_field="object", superpoint_field="part")
    sample, _ = network_input(preprocessing, PointCloud(np.arange(15.0).reshape(5, 3), fields), classes)
    batch = collate([sample, sample])
    assert batch.instances.tolist() == [-1, 0, 0, 1, -1] * 2
    assert batch.superpoints.tolist() == [0, 0, 1, 1, 2] * 2
    assert batch.offsets.tolist() == [0, 5, 10]


@pytest.mark.parametrize("feature", ["height:3", "relief:3"])
def test_heights_resist_low_outliers(feature):
    xyz = np.vstack([plane(), [[10, 10, 4], [11, 10, -30], [11.5, 10.5, -8]]])
    found = heights(xyz, feature)
    np.testing.assert_allclose(found[:-3], 0, atol=1e-4)
    np.testing.assert_allclose(found[-3:], [4, -30, -8], atol=1e-4)


def test_relief_follows_a_slope_and_passes_beneath_a_roof():
    xyz = plane(slope=0.8)
    roof, inner = (np.abs(xyz[:, :2] - 15) < 2).all(axis=1), (np.abs(xyz[:, :2] - 15) < 11).all(axis=1)
    assert np.median(heights(xyz, "height:3")) > 2
    assert heights(xyz, "relief:3")[inner].max() < 0.8 * 0.5  # the rise within one cell
    xyz[roof, 2] += 6
    assert heights(xyz, "relief:3")[roof].min() > 6 - 0.8 * 4  # at worst level with the roof's uphill edge


@pytest.mark.parametrize("feature", ["height:2", "relief:2"])
def test_a_tile_with_its_halo_has_the_heights_of_the_whole_scene(feature):
    xyz = np.random.default_rng(0).uniform(0, 30, (4000, 3))
    distance = np.abs(xyz[:, :2] - 15).max(axis=1)
    read = distance <= 4 + Preprocessing(0.25, (feature,)).halo
    assert not read.all()
    tile = heights(xyz[read], feature, anchor=xyz.min(axis=0))
    np.testing.assert_array_equal(tile[distance[read] <= 4], heights(xyz, feature)[distance <= 4])


def test_heights_cost_nothing_for_empty_space_and_do_not_change_with_it():
    xyz = field_scan().xyz
    together = heights(np.vstack([xyz, [[1e7, 2e7, 3]]]), "relief:2")
    np.testing.assert_array_equal(together, [*heights(xyz, "relief:2"), 0])


def test_single_point_gives_finite_features():
    sample, _ = network_input(
        Preprocessing(0.1, ("height:1", "relief:1", "normals", "shape:8")), PointCloud([[1, 2, 3]])
    )
    assert np.isfinite(sample.features).all()


@pytest.mark.parametrize(
    ("feature", "missing"), [("colour", "red"), ("returns", "return_number"), ("field:nir", "nir")]
)
def test_missing_feature_says_what_was_found_and_the_way_out(feature, missing):
    cloud = PointCloud(np.zeros((1, 3)), {"gps_time": np.zeros(1)})
    with pytest.raises(InputError, match=rf"scan\.las.*{missing}.*gps_time.*data\.features"):
        Preprocessing(1.0, (feature,)).select(cloud, "scan.las")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"voxel_size": 0}, "voxel_size"),
        ({"voxel_size": 1e-12, "features": ["height:1"]}, "height:1 reaches over"),
        ({"features": ["color"]}, "color is not one of.*colour"),
        ({"features": ["height"]}, "argument: 'radius'"),
        ({"features": ["height:-1"]}, "radius.*greater than 0"),
        ({"features": ["shape:0.5"]}, "neighbours"),
        ({"features": []}, "data.features"),
        ({"up_axis": "up"}, "up_axis"),
        ({"up_axis": [0, 0, 0]}, "up_axis"),
    ],
)
def test_bad_settings_are_explained(arguments, message):
    with pytest.raises(InputError, match=message):
        Preprocessing(**{"voxel_size": 1.0} | arguments)
