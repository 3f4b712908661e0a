import json
import re
from dataclasses import replace

import numpy as np
import pytest

from stratformer.cli.main import main
from stratformer.io import PointCloud, read_cloud, write_cloud
from stratformer.survey.status import read_status
from stratformer.viz.check_page import write_check_page
from stratformer.viz.relief import shaded_tiles
from tests.inference.scans import survey, survey_checkpoint
from tests.viz.gestures import double_click, link_of, swipe

NAMES = ["a.laz", "b & 'c'.laz", "d.laz"]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    root = tmp_path_factory.mktemp("check")
    (root / "raw").mkdir()
    survey_checkpoint().save(root / "model.ckpt")
    for index, name in enumerate(NAMES):
        survey(300, index, (1000 + 100 * index, 5000, 0)).write(root / "raw" / name)
    (root / "raw" / "broken.laz").write_bytes(b"<img src=x>")
    assert main(["predict", str(root / "model.ckpt"), str(root / "raw"), "-o", str(root / "out")]) != 0
    assert main(["view", str(root / "out"), "--views", "2"]) == 0
    return root / "out"


def column(page, number):
    return page.locator(f"tbody td:nth-child({number})").all_text_contents()


def middle_of(page, name):
    return page.evaluate(
        """(name) => {
          const [left, top, width, height] = page.map.placement()(page.tiles.find((tile) => tile.name === name));
          const box = page.map.canvas.getBoundingClientRect();
          return [box.left + left + width / 2, box.top + top + height / 2];
        }""",
        name,
    )


def test_the_table_the_map_and_the_way_into_a_tile(visit, labelled):
    doubts = {name: 1 - read_cloud(labelled / name).fields["pred_score"].mean() for name in NAMES}
    ranked = sorted(NAMES, key=doubts.get, reverse=True)
    page = visit(labelled / "check.html", size=(900, 420))
    assert column(page, 1) == [*ranked, "broken.laz"]
    assert column(page, 2) == [*(f"{doubts[name]:.1%}" for name in ranked), ""]
    assert column(page, 4) == ["View", "View", "", ""]
    page.get_by_role("button", name="ground").click()
    shares = [(read_cloud(labelled / name).fields["pred_label"] == 2).mean() for name in NAMES]
    assert column(page, 6)[:3] == [f"{share:.1%}" for share in sorted(shares, reverse=True)]
    page.get_by_role("button", name="State").click()
    page.get_by_role("button", name="broken.laz").click()
    assert (column(page, 3)[0], "LASF" in page.locator("#selected").inner_text()) == ("failed", True)
    page.mouse.click(*middle_of(page, ranked[2]))
    assert page.locator("code").inner_text().startswith("stratformer view ")
    double_click(page, *middle_of(page, ranked[0]))
    assert page.locator("#title").inner_text() == ranked[0]
    assert "2 ground" in page.locator("#legend").inner_text()
    page.locator("#colourings").get_by_text("Score").dispatch_event("click")
    link_of(page)
    page.reload()
    assert page.locator("#colourings [aria-pressed=true]").inner_text() == "Score"
    page.locator("#back").click()
    page.locator(".viewer").wait_for(state="detached")
    assert (column(page, 3)[0], page.locator("#selected strong").inner_text()) == ("failed", ranked[0])


def test_ten_thousand_tiles_on_a_phone(visit, labelled, tmp_path, monkeypatch):
    monkeypatch.setattr("stratformer.viz.relief._MAX_POINTS_TO_READ", 0)
    model, tiles = read_status(labelled)[0], []
    for index in range(10_000):
        corner = 1000.0 * np.array([*divmod(index, 100), 0])
        summary = replace(model.summary, doubt=index * 7919 % 10_000 / 1e5, bounds=[list(corner), list(corner + 1000)])
        tiles.append(replace(model, output=labelled / f"{index:04}.laz", summary=summary))
    write_check_page(labelled, tiles, tmp_path / "page.html", views=0)
    assert (tmp_path / "page.html").stat().st_size < 8e6
    page = visit(tmp_path / "page.html", size=(390, 700), phone=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert (len(column(page, 1)), column(page, 1)[0]) == (100, "2321.laz")
    x, y = middle_of(page, "5050.laz")
    swipe(page, [(x - 10, y), (x - 120, y)], [(x + 10, y), (x + 120, y)])
    page.touchscreen.tap(*middle_of(page, "5150.laz"))
    assert page.locator("[aria-current=true] td").first.inner_text() == "5150.laz"
    assert middle_of(page, "5150.laz")[0] - middle_of(page, "5050.laz")[0] > 20
    page.get_by_label("Find a tile").fill("999")
    assert page.locator("#range").inner_text() == "1 to 19 of 19 tiles"


@pytest.mark.parametrize("has_raster", [False, True])
def test_terrain_is_lit_from_the_north_west(labelled, tmp_path, has_raster):
    x, y = np.indices((60, 60)).reshape(2, -1) - 29.5
    write_cloud(tmp_path / "hill.laz", PointCloud(np.stack([x, y, -(abs(x) + abs(y)) / 2 * (not has_raster)], axis=1)))
    tile = read_status(labelled)[0]
    tile = replace(tile, output=tmp_path / "hill.laz", summary=replace(tile.summary, bounds=[[-30] * 3, [30] * 3]))
    if has_raster:
        import rasterio

        tile = replace(tile, products=[tmp_path / "hill.dtm.tif"])
        grid = rasterio.Affine(1, 0, -30, 0, -1, 30)
        with rasterio.open(tile.products[0], "w", "GTiff", 60, 60, 1, transform=grid, dtype="float32") as raster:
            raster.write(-(abs(x) + abs(y)).reshape(1, 60, 60) / 2)
    picture = shaded_tiles([tile])[0]
    assert picture[60, 60] > picture[60, -60] > picture[-60, -60] > 0


def test_the_command_refuses_a_raw_folder_and_an_existing_page(labelled, capsys):
    assert main(["view", str(labelled.parent / "raw")]) == main(["view", str(labelled)]) == 2
    assert re.search("no records.*--overwrite", capsys.readouterr().err, re.DOTALL)


def test_a_checkpoint_gives_feature_colours(labelled, tmp_path):
    arguments = ["view", str(labelled.parent / "raw" / "a.laz"), "-o", str(tmp_path), "--feature-colours"]
    assert main(arguments) == 2
    assert main([*arguments, "--checkpoint", str(labelled.parent / "model.ckpt"), "--max-points", "99"]) == 0
    scene = json.loads(re.search('json">(.*?)</script>', (tmp_path / "a.html").read_text("utf-8"))[1])
    assert scene["first"] == scene["colourings"][-1]["name"] == "Features"
    assert len(scene["colourings"][-1]["values"][1]) == 4 * 99


def test_a_checkpoint_with_own_classes_needs_consent(labelled, tmp_path, capsys):
    import torch

    content = torch.load(labelled.parent / "model.ckpt")
    content["stratformer"]["preprocessing"]["features"] = [{"_target_": "absent_module.Feature"}]
    torch.save(content, tmp_path / "own.ckpt")
    arguments = ["view", str(labelled / "a.laz"), "-o", str(tmp_path), "--checkpoint", str(tmp_path / "own.ckpt")]
    assert main(arguments) == 2
    assert "--allow-import" in capsys.readouterr().err
    assert main([*arguments, "--allow-import"]) == 2
    assert "cannot be imported" in capsys.readouterr().err
