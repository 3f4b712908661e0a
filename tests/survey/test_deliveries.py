"""Products through the command: they are recorded, kept up to date and never replace anything unasked."""

import csv
import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from stratformer import Predictor
from stratformer.cli.main import main
from stratformer.io import PointCloud, copy_cloud, read_cloud, write_cloud
from stratformer.survey import read_status
from tests.inference.scans import rooms_checkpoint
from tests.survey.folders import files, same_labels, write_tile
from tests.training.runs import run_process

ORDER = "--terrain", "--height-above-ground", "--objects", "out/objects.csv", "--object-classes", "vegetation,building"


def test_products_are_made_once_and_again_beside_an_added_tile(predict, capsys):
    def times():
        return [os.stat(f"out/{column}.dtm.tif").st_mtime_ns for column in (0, 5)]

    for column in (0, 5):
        write_tile(Path(f"tiles/{column}.laz"), column)
    assert predict("tiles", "-o", "out") == predict("tiles", "-o", "out", "--skip-finished", *ORDER) == 0
    assert files(Path("out")) == ["0.dtm.tif", "0.laz", "5.dtm.tif", "5.laz", "objects.csv"]
    assert "height_above_ground" in read_cloud("out/0.laz").fields and main(["status", "out"]) == 0
    with open("out/objects.csv", encoding="utf-8-sig") as table:
        assert "class" in next(csv.reader(table))
    before = times()
    write_tile(Path("tiles/6.laz"), 6)
    assert predict("tiles", "-o", "out", "--skip-finished", *ORDER) == main(["status", "out"]) == 0
    assert [old == new for old, new in zip(before, times(), strict=True)] == [True, False]
    os.rename("out/objects.csv", "objects.csv")
    assert main(["status", "out"]) == 1 and "its objects are not in objects.csv" in capsys.readouterr().out
    assert predict("tiles/0.laz", "-o", "out", "--skip-finished", *ORDER) == 0
    assert [tile.state for tile in read_status("out")] == ["finished", "stale", "stale"]
    os.remove("out/0.dtm.tif")
    assert main(["status", "out"]) == 1 and "products have not been made" in capsys.readouterr().out


def test_products_stay_seamless_when_outputs_move_or_one_is_corrected(predict):
    def products():
        return [Path("out", name).read_bytes() for name in ("0.dtm.tif", "objects.csv")]

    for column in (0, 1):
        write_tile(Path(f"tiles/{column}.laz"), column)
    assert predict("tiles", "-o", "out", *ORDER) == 0
    before = products()
    os.rename("tiles", "moved")
    assert predict("moved", "-o", "out", "--skip-finished", *ORDER) == 0 and products() == before
    copy_cloud("out/1.laz", "out/1.laz", {"classification": np.full(250, 9)})
    assert predict("moved", "-o", "out", "--skip-finished", *ORDER) == 1 and products() == before


def test_the_output_of_an_archived_input_stays_and_lends_its_margin(predict):
    for column in (0, 1):
        write_tile(Path(f"tiles/{column}.laz"), column)
    write_tile(Path("later/2.laz"), 2)
    assert predict("tiles", "later", "-o", "whole", "--terrain") == predict("tiles", "-o", "out", *ORDER) == 0
    before = [os.stat(f"out/{name}").st_mtime_ns for name in ("1.laz", "1.dtm.tif")]
    os.remove("tiles/0.laz")
    for _ in range(2):
        assert predict("tiles", "-o", "out", "--skip-finished", *ORDER) == 0
        assert [os.stat(f"out/{name}").st_mtime_ns for name in ("1.laz", "1.dtm.tif")] == before
    os.rename("later/2.laz", "tiles/2.laz")
    assert predict("tiles", "-o", "out", "--skip-finished", *ORDER) == 0
    assert [tile.state for tile in read_status("out")] == ["finished"] * 3
    assert same_labels("out/1.laz", "whole/1.laz")
    assert Path("out/2.dtm.tif").read_bytes() == Path("whole/2.dtm.tif").read_bytes()


def test_epochs_keep_their_own_objects_and_a_later_call_adds_to_the_table(predict):
    def origins():
        with open("out/objects.csv", encoding="utf-8") as table:
            return {row["files"] for row in csv.DictReader(table)}

    for seed, (epoch, column) in enumerate(itertools.product(("old", "new"), (0, 1))):
        write_tile(Path(f"tiles/{epoch}/t{column}.laz"), column, seed=seed)
    assert predict("tiles", "-o", "out", *ORDER) == 0
    before = origins()
    assert "old/t0.laz; old/t1.laz" in before and not any("old" in names and "new" in names for names in before)
    write_tile(Path("later/t9.laz"), 9)
    assert predict("later", "-o", "out", "--skip-finished", *ORDER) == main(["status", "out"]) == 0
    assert origins() == {*before, "t9.laz"}


def test_an_empty_tile_has_no_raster_and_is_finished(predict):
    write_tile(Path("tiles/0.laz"), 0, count=0)
    assert predict("tiles", "-o", "out", *ORDER) == main(["status", "out"]) == 0
    assert files(Path("out")) == ["0.laz", "objects.csv"]


def test_an_instance_has_the_score_of_its_record(predict):
    rooms_checkpoint().save("rooms.ckpt")
    rng = np.random.default_rng(0)
    write_cloud("room.ply", PointCloud(rng.random((600, 3)) * [3, 3, 1], {"rgb": rng.random((600, 3))}))
    assert predict("room.ply", "-o", "out", "--objects", "objects.csv", model="rooms.ckpt") == 0
    expected = sorted(Predictor("rooms.ckpt").predict("room.ply").objects["score"], reverse=True)
    with open("objects.csv", encoding="utf-8") as table:
        assert expected and [float(row["score"]) for row in csv.DictReader(table)] == pytest.approx(expected, abs=1e-4)


def test_a_user_s_raster_or_table_stops_the_call(predict, capsys):
    write_tile(Path("tiles/0.laz"), 0)
    os.mkdir("out")
    for name in ("0.dtm.tif", "objects.csv"):
        Path("out", name).write_text("mine")
        assert predict("tiles", "-o", "out", *ORDER) == 2 and name in capsys.readouterr().err
        assert files(Path("out")) == [name] and Path("out", name).read_text() == "mine"
        os.remove(Path("out", name))
    assert predict("tiles", "-o", "out", "--objects", "a.geojson") == 2 and "no CRS" in capsys.readouterr().err


@pytest.mark.slow
def test_the_ranks_of_a_launcher_make_the_same_products(predict, model):
    for column in range(3):
        write_tile(Path(f"tiles/{column}.laz"), column)
    assert predict("tiles", "-o", "out", *ORDER) == 0
    os.rename("out", "plain")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    status, output = run_process(*launcher, "-m", "stratformer", "predict", model, "tiles", "-o", "out", *ORDER)
    assert status == main(["status", "out"]) == 0, output
    for name in ("objects.csv", "0.dtm.tif", "1.dtm.tif", "2.dtm.tif"):
        assert Path("out", name).read_bytes() == Path("plain", name).read_bytes()
