import warnings

import laspy
import numpy as np
import pyproj
import pytest
import torch

from stratformer import load_model
from stratformer.data.demo import DemoDataset
from stratformer.errors import InputError
from stratformer.inference import Predictor
from stratformer.inference.classification import was_predicted
from stratformer.io import PointCloud, open_cloud, read_cloud, write_cloud
from tests.inference.scans import survey, survey_checkpoint


@pytest.fixture(scope="module")
def predictor(survey_model):
    return Predictor(survey_model, device="cpu")


@pytest.fixture(scope="module")
def expected(predictor):
    prediction = predict_las(predictor, survey())
    assert len(set(prediction.label)) > 1
    return prediction


@pytest.fixture(scope="module")
def room():
    return DemoDataset(density=60).scenes("val")[0].load()


def predict_las(predictor, las, xyz=None):
    fields = {
        name: np.array(las[name]) for name in ("return_number", "number_of_returns", "classification", "withheld")
    }
    return predictor.predict(las.xyz if xyz is None else xyz, **fields)


def through_file(predictor, las, folder, **options):
    las.write(folder / "in.laz")
    predictor.predict_file(folder / "in.laz", folder / "out.laz", overwrite=True, **options)
    return laspy.read(folder / "out.laz")


@pytest.mark.parametrize("origin", [(0, 0, 0), (770_500.37, 6_277_500.11, -20.25)])
def test_a_file_keeps_everything_and_its_origin_changes_nothing(predictor, expected, tmp_path, origin):
    las = survey(origin=origin)
    las.vlrs.append(laspy.VLR("someone", 7, "a note", b"kept"))
    written = through_file(predictor, las, tmp_path)
    for name in las.point_format.dimension_names:
        np.testing.assert_array_equal(written[name], las[name])
    assert written.vlrs.get_by_id("someone")[0].record_data == b"kept"
    np.testing.assert_array_equal(written.pred_label, expected.label)
    np.testing.assert_array_equal(written.pred_score, expected.score)
    assert set(expected.label) <= set(predictor.classes) == {2, 5, 6}
    assert expected.instance is None and expected.score.min() >= 1 / 3 and expected.score.max() <= 1


def test_a_spilled_file_gets_the_labels_of_its_arrays_and_leaves_nothing_behind(predictor, tmp_path, tiny_blocks):
    las = survey(2500, side=30)
    from_arrays = predict_las(predictor, las)
    written = through_file(predictor, las, tmp_path)
    np.testing.assert_array_equal(written.pred_label, from_arrays.label)
    np.testing.assert_array_equal(written.pred_score, from_arrays.score)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.laz", "out.laz"]


def test_unusable_rows_are_kept_unlabelled_and_change_nothing(predictor, expected, tmp_path):
    las = survey()
    xyz = np.vstack([[[np.nan, 0, 0], [1, 1, -50], [2, 2, -50]], las.xyz])
    first = {"return_number": 1, "number_of_returns": 1, "classification": [2, 7, 2], "withheld": [0, 0, 1]}
    fields = {name: np.concatenate([np.broadcast_to(values, 3), las[name]]) for name, values in first.items()}
    write_cloud(tmp_path / "in.ply", PointCloud(xyz, {name: v.astype(np.uint8) for name, v in fields.items()}))
    summary = predictor.predict_file(tmp_path / "in.ply", tmp_path / "out.ply")
    assert (summary.num_points, summary.num_unlabelled) == (1503, 3)
    written = read_cloud(tmp_path / "out.ply")
    np.testing.assert_array_equal(written.xyz, xyz)
    np.testing.assert_array_equal(written.fields["pred_label"], [-1, -1, -1, *expected.label])


def test_predicting_on_an_output_replaces_its_predictions(predictor, expected, tmp_path):
    las = survey()
    las.add_extra_dims([laspy.ExtraBytesParams(name, "i4") for name in ("pred_label", "pred_instance")])
    written = through_file(predictor, las, tmp_path)
    assert sorted(written.point_format.extra_dimension_names) == ["pred_label", "pred_score"]
    np.testing.assert_array_equal(written.pred_label, expected.label)


@pytest.mark.parametrize("point_format", [1, 6])
@pytest.mark.parametrize("replace_ignored", [False, True])
def test_classification(predictor, tmp_path, point_format, replace_ignored):
    las = survey(300, point_format=point_format, side=7)
    las.classification[:5] = [7, 9, 17, 0, 1]
    las.synthetic[:150] = 1
    written = through_file(predictor, las, tmp_path, classification=True, replace_ignored=replace_ignored)
    kept = 1 if replace_ignored else 3  # Noise has no prediction to take.
    finer = np.isin(las.classification, [3, 4]) & (written.pred_label == 5)
    labels = np.where(finer, las.classification, written.pred_label)
    assert finer.any()
    np.testing.assert_array_equal(written.classification, [*[7, 9, 17][:kept], *labels[kept:]])
    np.testing.assert_array_equal(written.synthetic, las.synthetic)


def test_only_unclassified_keeps_corrections_and_the_file_says_what_was_predicted(predictor, tmp_path):
    def marks():
        with open_cloud(tmp_path / "out.laz") as reader:
            return was_predicted(reader), was_predicted(reader, partly=True)

    las = survey(300, side=7)
    las.classification[:100] = np.arange(100) % 2
    through_file(predictor, las, tmp_path)
    assert marks() == (False, False)
    written = through_file(predictor, las, tmp_path, classification=True, only_unclassified=True)
    np.testing.assert_array_equal(written.classification, [*written.pred_label[:100], *las.classification[100:]])
    assert marks() == (True, True)
    written = through_file(predictor, las, tmp_path, classification=True)
    through_file(predictor, written, tmp_path, classification=True, only_unclassified=True)
    assert marks() == (True, False)


def test_a_code_that_does_not_fit_is_refused(tmp_path):
    survey_checkpoint(classes={"classes": ["a", "b", {"name": "mast", "codes": 64}]}).save(tmp_path / "m.ckpt")
    with pytest.raises(InputError, match=r"64 of class 'mast'.*0 to 31"):
        through_file(Predictor(tmp_path / "m.ckpt"), survey(10, point_format=1), tmp_path, classification=True)
    assert not (tmp_path / "out.laz").exists()


def test_an_input_is_overwritten_only_when_asked(predictor, tmp_path):
    path = tmp_path / "a.las"
    survey(50).write(path)
    with pytest.raises(InputError, match="overwrite"):
        predictor.predict_file(path, tmp_path / ".." / tmp_path.name / "a.las")
    with pytest.raises(InputError, match="--overwrite-input"):
        predictor.predict_file(path, path, overwrite=True)
    survey(50).write(tmp_path / "b.las")
    with pytest.raises(InputError, match="--overwrite "):
        predictor.predict_file(tmp_path / "b.las", path, overwrite_input=True)
    assert "pred_label" not in read_cloud(path).fields
    predictor.predict_file(path, path, overwrite_input=True)
    assert "pred_label" in read_cloud(path).fields


def test_a_missing_feature_is_explained(predictor, rooms_model):
    with pytest.raises(InputError, match=r"needs the field 'return_number'.*fields are intensity.*trained without"):
        predictor.predict(np.zeros((3, 3)), intensity=np.ones(3))
    with pytest.raises(InputError, match=r"needs colour.*only coordinates"):
        Predictor(rooms_model).predict(np.zeros((3, 3)))


@pytest.mark.parametrize(
    ("factor", "message"),
    [(1 / 0.3048, "feet.*--scale 0.3048"), (1000, "millimetres.*--scale 0.001")],
)
def test_other_units_warn(predictor, factor, message):
    las = survey(200, side=6)
    with pytest.warns(UserWarning, match=message):
        predict_las(predictor, las, las.xyz * factor)


@pytest.mark.parametrize("factor", [1, 1 / 0.3048])
def test_neither_a_stray_point_nor_a_dense_blob_sways_the_guess(survey_model, factor):
    rng = np.random.default_rng(0)
    xyz = np.vstack([survey(900, side=14).xyz, 5 + 0.2 * rng.random((6000, 3)), [[5, 5, 3000]]]) * factor
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Predictor(survey_model).predict(xyz, return_number=np.ones(len(xyz)), number_of_returns=np.ones(len(xyz)))
    assert ["are feet" in str(warning.message) for warning in caught] == ([] if factor == 1 else [True])


@pytest.mark.filterwarnings("error")
def test_a_known_unit_is_converted_and_never_guessed(predictor, expected, tmp_path):
    las = survey()
    fields = {name: np.array(las[name]) for name in ("return_number", "number_of_returns")}
    feet = las.xyz / (1, 1, 1200 / 3937)
    np.testing.assert_array_equal(
        predictor.predict(PointCloud(feet, fields, crs="EPSG:26910+6360")).label, expected.label
    )
    sparse = survey(200, side=30)
    sparse.header.add_crs(pyproj.CRS("EPSG:2154"))
    through_file(predictor, sparse, tmp_path)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:4978", None])
def test_coordinates_that_are_no_map_are_refused(predictor, crs):
    las = survey(200, side=6)
    fields = {name: np.array(las[name]) for name in ("return_number", "number_of_returns")}
    with pytest.raises(InputError, match=crs or "degrees"):
        predictor.predict(PointCloud(las.xyz * (1e-5, 1e-5, 1), fields, crs=crs))


def test_blank_colour_is_refused(rooms_model, room):
    with pytest.raises(InputError, match="zero at every point"):
        Predictor(rooms_model).predict(room.xyz, colour=np.zeros_like(room.xyz))


@pytest.mark.parametrize("tile_points", [10**6, 300])
def test_probabilities_and_features(survey_model, tile_points, tiny_blocks):
    predictor, las = Predictor(survey_model, tile_points=tile_points), survey(380, side=12)
    xyz, ones = np.vstack([las.xyz, [[np.nan] * 3]]), np.ones(381)
    result = predictor.predict(xyz, probabilities=True, features=True, return_number=ones, number_of_returns=ones)
    assert result.probabilities.shape == (381, 3) and result.features.shape == (381, 16)
    np.testing.assert_allclose(result.probabilities.sum(axis=1), [*ones[1:], 0], atol=1e-5)
    np.testing.assert_array_equal(result.probabilities.max(axis=1), result.score)
    np.testing.assert_array_equal(np.array([2, 5, 6])[result.probabilities[:-1].argmax(axis=1)], result.label[:-1])
    if tile_points > 380:
        with torch.no_grad():
            again = load_model(survey_model).head(torch.from_numpy(result.features[:-1])).softmax(dim=1)
        np.testing.assert_allclose(again, result.probabilities[:-1], atol=1e-4)


def test_feature_colours_are_the_principal_components(predictor, tmp_path):
    written = through_file(predictor, survey(300, side=7), tmp_path, feature_colours=True)
    features = predictor.predict(tmp_path / "in.laz", features=True).features
    components = np.linalg.svd(features - features.mean(axis=0), full_matrices=False)[0]
    for channel in range(3):
        assert abs(np.corrcoef(written[f"pred_feature_{channel}"], components[:, channel])[0, 1]) > 0.95
    assert "pred_feature_0" not in through_file(predictor, written, tmp_path).point_format.dimension_names


def test_scaling_undoes_other_units(survey_model, expected):
    las = survey()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scaled = predict_las(Predictor(survey_model, scale=0.3048), las, las.xyz / 0.3048)
    np.testing.assert_array_equal(scaled.label, expected.label)


@pytest.mark.filterwarnings("ignore:.*apart")
def test_a_margin_is_borrowed_from_adjacent_files(predictor, tmp_path):
    survey(1500, 1, origin=(-16, 0, -5)).write(tmp_path / "near.las")
    survey(300, 2, origin=(-900, 0, -5)).write(tmp_path / "far.las")
    (tmp_path / "bad.las").write_bytes(b"junk")
    las = survey()
    alone = through_file(predictor, las, tmp_path)
    unreached = through_file(predictor, las, tmp_path, adjacent=[tmp_path / "far.las", tmp_path / "in.laz"])
    np.testing.assert_array_equal(unreached.pred_score, alone.pred_score)
    with pytest.warns(UserWarning, match=r"No margin.*bad\.las"):
        joined = through_file(predictor, las, tmp_path, adjacent=[tmp_path / "bad.las", tmp_path / "near.las"])
    assert len(joined.points) == 1500 and (joined.pred_label > 0).all()
    assert (joined.pred_score != alone.pred_score)[las.x < 1].all()


@pytest.mark.parametrize("tile_points", [None, 150])
def test_instances_have_one_thing_class_each(rooms_model, room, tile_points, tiny_blocks):
    predictor = Predictor(rooms_model, tile_points=tile_points)
    result = predictor.predict(torch.from_numpy(room.xyz), colour=room.colour())
    ids = np.unique(result.instance[result.instance >= 0])
    assert len(ids) and ids.tolist() == list(range(len(ids)))
    for number in ids:
        (label,) = set(result.label[result.instance == number])
        assert label in DemoDataset.classes.things
    np.testing.assert_array_equal(predictor.predict(room).instance, result.instance)


@pytest.mark.parametrize("count", [0, 1, 2])
def test_tiny_inputs(rooms_model, count):
    result = Predictor(rooms_model).predict(np.zeros((count, 3)), colour=np.ones((count, 3)))
    assert len(result.label) == len(result.instance) == count and (result.label >= 0).all()
