"""A robot's loop: frames and records in, objects out."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from stratformer import Predictor
from stratformer.data.demo import DemoDataset
from stratformer.errors import InputError
from stratformer.models import PanopticOutput, PanopticSegmenter, QueryPrediction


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


def test_masked_pixels_get_no_label(predictor, frame):
    masked = np.ma.masked_array(frame[0].copy())
    masked[:5] = np.ma.masked
    assert (predictor.predict(masked, colour=frame[1]).label[:5] == -1).all()


def test_a_stream_of_like_frames_is_checked_once(rooms_model, frame, monkeypatch):
    checks = []
    monkeypatch.setattr("stratformer.inference.engine.warn_about_spacing", lambda *given: checks.append(given))
    predictor = Predictor(rooms_model)
    for factor, expected in [(1, 1), (1.05, 1), (3.28, 2)]:
        predictor.predict(frame[0] * factor, colour=frame[1])
        assert len(checks) == expected


def test_a_tile_with_more_objects_than_queries_is_split_again(rooms_model, monkeypatch):
    def perfect(model, batch):
        """Each query finds one of its scene's objects, whose number is its red value."""
        numbers, queries = (255 * batch.features[:, 0]).round(), model.num_queries
        masks = torch.full((batch.num_points, queries), -9.0)
        for start, end in pairwise(batch.offsets.tolist()):
            for query, number in enumerate(numbers[start:end][numbers[start:end] > 0].unique()[:queries]):
                masks[start:end, query][numbers[start:end] == number] = 9
        classes = torch.tensor([9.0, 0, 0, 0]).expand(batch.num_scenes, queries, 4)
        semantic = 9 * torch.eye(5)[torch.where(numbers > 0, model.thing_classes[0], 0)]
        used = torch.ones(batch.num_scenes, queries, dtype=torch.bool)
        found = [QueryPrediction(classes, masks)]
        return PanopticOutput(semantic, found, used, None, None, None, batch.xyz, batch.offsets, model.thing_classes, 1)

    monkeypatch.setattr(PanopticSegmenter, "forward", perfect)
    x, y = np.mgrid[:49, :49].reshape(2, -1)
    truth = np.where((x % 7 < 4) & (y % 7 < 4), 1 + x // 7 * 7 + y // 7, 0)
    colour = np.column_stack([truth, x, y]).astype(np.uint8)
    result = Predictor(rooms_model).predict(0.15 * np.column_stack([x, y, truth > 0]) + 1, colour=colour)
    assert result.instance.max() + 1 == 49 and len(set(zip(result.instance, truth, strict=True))) == 50
