"""A robot's loop: frames and records in, objects out."""

import numpy as np
import pytest

from stratformer import Predictor
from stratformer.data.demo import DemoDataset
from stratformer.errors import InputError


@pytest.fixture(scope="module")
def predictor(rooms_model):
    return Predictor(rooms_model)


@pytest.fixture(scope="module")
def frame():
    room = DemoDataset(density=60).scenes("val")[0].load()
    xyz = room.xyz[:1200].astype(np.float32).reshape(30, 40, 3)
    xyz[0, :30], xyz[1, 0] = 0, np.nan
    return xyz, np.rint(255 * room.colour()[:1200]).astype(np.uint8).reshape(30, 40, 3)


def test_a_frame_is_answered_in_its_shape(predictor, frame):
    xyz, colour = frame
    result = predictor.predict(xyz, colour=colour, probabilities=True)
    rows = predictor.predict(xyz.reshape(-1, 3), colour=colour.reshape(-1, 3))
    assert result.label.shape == result.score.shape == result.instance.shape == (30, 40)
    assert result.probabilities.shape == (30, 40, 5)
    np.testing.assert_array_equal(result.instance.ravel(), rows.instance)
    assert np.flatnonzero(result.label < 0).tolist() == [*range(30), 40]


@pytest.mark.parametrize("order", "<>")
def test_records_as_ros_gives_them(predictor, frame, order):
    xyz, colour = frame
    layout = {"names": [*"xyz", "rgb"], "formats": [f"{order}f4"] * 4, "offsets": [0, 4, 8, 16], "itemsize": 32}
    records = np.zeros((30, 40), layout)
    records["x"], records["y"], records["z"] = xyz.transpose(2, 0, 1)
    records["rgb"] = (colour.astype(np.uint32) << np.uint32([16, 8, 0])).sum(axis=2, dtype=np.uint32).view(np.float32)
    expected = predictor.predict(xyz, colour=colour)
    np.testing.assert_array_equal(predictor.predict(records).score, expected.score)
    np.testing.assert_array_equal(predictor.predict(records.ravel()).score, expected.score.ravel())


def test_each_object_has_a_record_in_the_input_s_coordinates(rooms_model, frame):
    xyz, colour = 1000 * frame[0], frame[1]
    result = Predictor(rooms_model, scale=0.001).predict(xyz, colour=colour)
    assert len(result.objects) and result.objects["id"].tolist() == list(range(result.instance.max() + 1))
    assert (np.diff(result.objects["score"]) <= 0).all()
    for record in result.objects:
        members = result.instance == record["id"]
        assert record["points"] == members.sum() and set(result.label[members]) == {record["label"]}
        np.testing.assert_allclose(record["centre"] - record["size"] / 2, xyz[members].min(axis=0), atol=0.01)
        np.testing.assert_allclose(record["size"], np.ptp(xyz[members], axis=0), atol=0.01)


def test_post_processing_settings(rooms_model, frame):
    assert not len(Predictor(rooms_model, min_score=1.0).predict(frame[0], colour=frame[1]).objects)
    for settings, message in [({"min_score": 2}, "min_score"), ({"minscore": 0.5}, "mean 'min_score'")]:
        with pytest.raises(InputError, match=message):
            Predictor(rooms_model, **settings)


@pytest.mark.parametrize("count", [0, 1])
def test_next_to_nothing_is_no_object(rooms_model, count):
    for colour in np.eye(3):
        predictor = Predictor(rooms_model, min_object_voxels=1)
        result = predictor.predict(np.ones((count, 3)), colour=np.tile(colour, (count, 1)))
        assert not len(result.objects) and (result.instance == -1).all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"scale": 0.001}, r"Predictor\(checkpoint, scale="), ({"intensity": np.ones((40, 30))}, r"start with \[30, 40")],
)
def test_wrong_keywords_are_explained(predictor, frame, keywords, message):
    with pytest.raises(InputError, match=message):
        predictor.predict(frame[0], colour=frame[1], **keywords)


def test_a_stream_of_like_frames_is_checked_once(rooms_model, frame, monkeypatch):
    checks = []
    monkeypatch.setattr("stratformer.inference.engine.warn_about_spacing", lambda *given: checks.append(given))
    predictor = Predictor(rooms_model)
    for factor, expected in [(1, 1), (1.05, 1), (3.28, 2)]:
        predictor.predict(frame[0] * factor, colour=frame[1])
        assert len(checks) == expected
