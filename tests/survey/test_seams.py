"""Which files lend each other a margin."""

import struct
import warnings
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stratformer.io import PointCloud, read_cloud, write_cloud
from stratformer.survey import predict_files
from stratformer.survey.footprints import Place, touching
from stratformer.survey.plans import read_plans
from stratformer.survey.records import Fingerprint
from tests.inference.scans import survey, survey_checkpoint
from tests.survey.folders import same_labels, write_tile


@pytest.fixture
def lenders(model, tmp_path, monkeypatch):
    """Labels the given coordinates as one file each, and says whose margins each has borrowed."""
    monkeypatch.chdir(tmp_path)

    def run(**clouds):
        for name, xyz in clouds.items():
            ones = np.ones(len(xyz), np.uint8)
            write_cloud(f"in/{name}.ply", PointCloud(xyz, {"return_number": ones, "number_of_returns": ones}))
        outcomes = predict_files(model, "in", "out", tile_points=10**5)
        return {o.source.stem: sorted(Path(path).stem for path in o.summary.lenders) for o in outcomes}

    return run


def ground(seed=0, side=24, count=2500):
    return survey(count, seed, side=side).xyz


def room(width, depth, corner=(0, 0, 0), walls=True):
    rng = np.random.default_rng(width)
    xyz = rng.random((1600, 3)) * (width, depth, 8)
    xyz[: 400 if walls else 1500, 2] *= 0.01
    for wall, (axis, position) in enumerate([(0, 0), (0, width), (1, 0), (1, depth)] if walls else []):
        xyz[400 + wall :: 4, axis] = position
    return xyz + corner


def test_inputs_that_touch_lend_margins_whatever_their_headers_say(predict, capsys):
    for column in (0, 1, 3):
        write_tile(Path(f"tiles/{column}.las"), column)
    with open("tiles/1.las", "rb+") as file:
        file.seek(179)
        file.write(struct.pack("<2d", 705_020, 705_010))
    assert predict("tiles", "-o", "together") == 0
    assert "header of tiles/1.las" in capsys.readouterr().err
    assert predict("tiles/0.las", "--adjacent", "tiles", "-o", "adjacent") == 0
    assert predict("tiles/0.las", "-o", "alone") == predict("tiles/3.las", "-o", "alone") == 0
    assert same_labels("together/0.las", "adjacent/0.las") and not same_labels("together/0.las", "alone/0.las")
    assert same_labels("together/3.las", "alone/3.las")


def test_the_same_ground_is_no_neighbour(predict):
    for name, height, seed in [("tile", 0, 0), ("other_datum", -20, 0), ("other_epoch", 0, 1), ("copy", 0, 0)]:
        write_tile(Path(f"tiles/{name}.las"), 0, height=height, seed=seed)
    assert predict("tiles", "--adjacent", "tiles", "-o", "out") == predict("tiles/tile.las", "-o", "alone.las") == 0
    assert all(same_labels(f"out/{name}.las", "alone.las") for name in ("tile", "other_datum", "copy"))


@pytest.mark.filterwarnings("ignore:.*apart")
@pytest.mark.parametrize("cut", ["straight", "diagonal", "buffered", "thinned", "sparse", "steep"])
def test_the_parts_of_one_survey_are_neighbours(lenders, cut):
    xyz = ground(side=120, count=1200) if cut == "sparse" else ground()
    xyz[:, 2] += xyz[:, 0] * (cut == "steep")
    beyond = xyz[:, 0] - (xyz[:, 1] if cut == "diagonal" else xyz[:, 0].mean())
    buffer = 4 * (cut in ("buffered", "thinned"))
    kept = np.random.default_rng(0).random((2, len(xyz))) < (0.6 if cut == "thinned" else 1)
    assert lenders(a=xyz[kept[0] & (beyond < buffer)], b=xyz[kept[1] & (beyond >= -buffer)]) == {"a": ["b"], "b": ["a"]}


def test_of_a_neighbour_s_versions_only_the_best_fit_lends(lenders):
    west, east = ground(side=12, count=600), ground(1, 12, 600) + np.array([12, 0, 0])
    found = lenders(west=west, datum=east - (0, 0, 20), east=east, raised=east - (0, 0, -2))
    assert found["west"] == ["east"] and found["datum"] == []


@pytest.mark.filterwarnings("ignore:.*apart")
@pytest.mark.parametrize(("corner", "walls"), [((0, 0, 0), True), ((-25, 0, 0), True), ((12, 6, 0), False)])
def test_rooms_with_an_origin_each_are_no_neighbours(lenders, corner, walls):
    assert lenders(a=room(24, 20, walls=walls), b=room(25, 18, corner, walls)) == {"a": [], "b": []}


def test_a_stray_point_makes_no_neighbours(lenders):
    far = ground(1, 12, 600) + np.array([500, 0, 0])
    assert lenders(a=np.vstack([ground(0, 12, 600), [[900, 6, 0]]]), b=far) == {"a": [], "b": []}


def test_each_quarter_of_a_tile_borrows_from_the_other_three(lenders):
    xyz = ground() - (12, 12, 0)
    quarter = (xyz[:, 0] >= 0) + 2 * (xyz[:, 1] >= 0)
    found = lenders(**{str(index): xyz[quarter == index] for index in range(4)})
    assert found == {str(index): [str(other) for other in range(4) if other != index] for index in range(4)}
    assert sum(len(read_cloud(f"out/{index}.ply")) for index in range(4)) == len(xyz)


@pytest.mark.parametrize("points_per_block", [1500, 10**6])
def test_a_tile_cut_into_four_gets_the_labels_of_the_whole(tmp_path, monkeypatch, points_per_block):
    monkeypatch.setattr("stratformer.inference.tiles.blocks.POINTS_PER_BLOCK", points_per_block)
    checkpoint, las = survey_checkpoint(), survey(4000, origin=(700_000, 6_000_000, 0), side=40)
    replace(checkpoint, preprocessing=replace(checkpoint.preprocessing, voxel_point="central")).save(
        tmp_path / "m.ckpt"
    )
    quarter = (las.X > 1234) + 2 * (las.Y > 2345)
    las.write(tmp_path / "whole.las")
    for index in range(4):
        las[quarter == index].write(tmp_path / f"part{index}.las")
    for inputs in ("whole.las", "part*.las"):
        predict_files(tmp_path / "m.ckpt", tmp_path / inputs, tmp_path / "out", tile_points=1000)
    whole = read_cloud(tmp_path / "out" / "whole.las").fields["pred_score"]
    for index in range(4):
        part = read_cloud(tmp_path / "out" / f"part{index}.las").fields["pred_score"]
        np.testing.assert_allclose(part, whole[quarter == index], atol=1e-4)


def test_a_point_is_labelled_although_a_borrowed_one_stands_for_its_voxel(tmp_path):
    for column in range(3):
        write_tile(tmp_path / "in" / f"{column}.las", column, count=1000)
    outcomes = predict_files("airborne", tmp_path / "in", tmp_path / "out", overlap=0)
    assert [outcome.summary.unlabelled for outcome in outcomes] == [0, 0, 0]


@pytest.mark.parametrize("box", [(20, 30), (0, 10), (22, 24), (20, 500), (0, 0), (np.nan, np.nan)])
def test_a_large_survey_believes_only_the_headers_that_fit_in(model, tmp_path, monkeypatch, box):
    def neighbours(most_decoded):
        monkeypatch.setattr("stratformer.survey.planning._MOST_FILES_DECODED", most_decoded)
        with warnings.catch_warnings(), pytest.raises(InterruptedError):
            warnings.simplefilter("ignore")
            predict_files(model, tmp_path / "in", tmp_path / str(most_decoded))
        return {name: set(others) for name, others in read_plans(tmp_path / str(most_decoded))[0].neighbours.items()}

    for column, row in np.ndindex(5, 5):
        write_tile(tmp_path / "in" / f"{column}{row}.las", column, row)
    with open(tmp_path / "in" / "22.las", "rb+") as file:
        file.seek(179)
        file.write(struct.pack("<2d", 700_000 + box[1], 700_000 + box[0]))
    monkeypatch.setattr("stratformer.survey.jobs.label", Mock(side_effect=InterruptedError))
    assert neighbours(0) == neighbours(100)
    assert any('"is_stated": true' in path.read_text() for path in (tmp_path / "0").rglob("places/*/*.json"))


@given(st.lists(st.tuples(*[st.integers(0, 40)] * 2, *[st.sampled_from([1, 5, 30])] * 2), max_size=12))
def test_the_index_finds_the_boxes_that_meet(boxes):
    boxes = {Path(str(index)): (x, y, x + w, y + h) for index, (x, y, w, h) in enumerate(boxes)}
    found = touching({path: Place(Fingerprint(""), 1, box) for path, box in boxes.items()})
    for path, a in boxes.items():
        meet = {other for other, b in boxes.items() if a[0] <= b[2] and b[0] <= a[2] and a[1] <= b[3] and b[1] <= a[3]}
        assert set(found[path]) == meet - {path}
