import re

import numpy as np
import pytest

from stratformer.cli.main import main
from stratformer.data.classes import ClassMap
from stratformer.io import PointCloud, write_cloud
from stratformer.viz import write_view
from stratformer.viz.palette import class_colour
from stratformer.viz.viewer import scene_of
from tests.viz.gestures import double_click, link_of, swipe

MARKUP = "</script><img src=x><!--"
CLASSES = ClassMap.from_dict(
    {"classes": [{"name": MARKUP, "codes": [1, 3]}, {"name": "roof", "codes": 2}], "ignore": 9}
)
MAST = [650_016.125, 6_860_015.5, 6.25]  # row 1, and the first that is drawn: high above the others
LOOK = """() => {
  viewer.draw();
  const gl = viewer.renderer.gl, pixels = new Uint8Array(4 * gl.canvas.width * gl.canvas.height);
  gl.readPixels(0, 0, gl.canvas.width, gl.canvas.height, gl.RGBA, gl.UNSIGNED_BYTE, pixels);
  const words = new Uint32Array(pixels.buffer);
  return [words.filter((word) => word !== words[0]).length, words.reduce((hash, word) => (hash * 31 + word) | 0, 0)];
}"""


def cloud():
    rng = np.random.default_rng(0)
    xyz = rng.random((2000, 3)) * [20, 20, 2] + [650_000, 6_860_000, 0]
    xyz[:, 0] = np.sort(xyz[:, 0])
    xyz[0], xyz[1] = np.nan, MAST
    fields = {
        "label": np.repeat([1, 3, 2, 9, -1], [500, 500, 500, 499, 1]),
        "pred_label": np.repeat([1, 1, 1, 2], 500),
        "instance": np.repeat([40, 30, 20, 10, 99], [500, 400, 200, 400, 500]),
        "pred_instance": np.repeat([7, 0, 1, -1], 500),
        "pred_score": np.full(2000, 0.75),
        "rgb": rng.random((2000, 3)),
    }
    fields |= {f"pred_feature_{index}": rng.integers(256, size=2000).astype(np.uint8) for index in range(3)}
    return PointCloud(xyz, fields, crs="EPSG:2154", no_data={"instance": 99})


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    path = tmp_path_factory.mktemp("view") / "scan & co.ply"
    write_cloud(path, cloud())
    return path


@pytest.fixture(scope="module")
def view(labelled):
    write_view(labelled, labelled.with_name("page.html"), classes=CLASSES)
    return labelled.with_name("page.html")


def test_a_predicted_classification_is_no_truth(tmp_path):
    write_cloud(tmp_path / "a.las", cloud().select(slice(1, 300)).with_xyz(np.random.default_rng(0).random((299, 3))))
    assert (
        main(["predict", "airborne", str(tmp_path / "a.las"), "-o", str(tmp_path / "b.las"), "--classification"]) == 0
    )
    names = {choice["name"] for choice in scene_of(tmp_path / "b.las", label_field="classification")["colourings"]}
    assert "Classification" in names and not names & {"Label", "Error"}


def colour_by(page, name):
    page.locator("#colourings").get_by_text(name, exact=True).dispatch_event("click")


def mast_on(page):
    return page.evaluate("""() => {
      const [x, y] = viewer.camera.projection()(...viewer.position(0)), box = viewer.canvas.getBoundingClientRect();
      return [x + box.left, y + box.top];
    }""")


def test_colourings_legends_and_filters(visit, view):
    page = visit(view, "#ERROR")
    assert page.locator("#legend span").all_inner_texts() == ["correct", "wrong", "not scored"]
    looks = {}
    for name in page.locator("#colourings button").all_inner_texts():
        colour_by(page, name)
        looks[name] = page.evaluate(LOOK)
    assert " ".join(looks) == "RGB Label Prediction Error Instance True instance Features Score Height"
    assert len({picture for _, picture in looks.values()}) == len(looks)
    assert re.fullmatch(r"≤ 0\.\d+ m ≥ 1\.\d+", " ".join(page.locator(".limits small").all_inner_texts()))
    colour_by(page, "Label")
    assert page.locator("#legend button").all_text_contents() == [
        "unlabelled1 point",
        f"{MARKUP}50.0%",
        "roof25.0%",
        "ignored25.0%",
    ]
    assert page.locator("img").count() == 0
    page.locator("#legend").get_by_text("roof").click()
    fewer = page.evaluate(LOOK)[0]
    colour_by(page, "Error")
    assert page.evaluate(LOOK)[0] == fewer < looks["Error"][0]
    assert page.locator("#chips").inner_text().startswith("true class: roof")
    page.get_by_text("Show all").click()
    assert page.evaluate(LOOK) == looks["Error"]
    assert page.locator("#filters").is_hidden()


def test_the_mouse_zooms_picks_and_centres_and_the_link_keeps_it_all(visit, view):
    page = visit(view)
    mast, whole = mast_on(page), page.evaluate("viewer.camera.distance")
    page.mouse.move(*mast)
    page.mouse.wheel(0, -600)
    page.wait_for_function(f"() => viewer.camera.distance < {whole / 2}")
    assert mast_on(page) == pytest.approx(mast, abs=3)
    page.mouse.click(*mast)
    shown = dict(zip(*(page.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True))
    assert [float(shown[axis]) for axis in "xyz"] == MAST
    assert (shown["Score"], shown["Instance"]) == ("0.75", f"{MARKUP} #7Hide")
    double_click(page, *mast)
    assert mast_on(page) == pytest.approx([485, 210], abs=1)
    page.get_by_label("Hide this predicted object").click()
    assert page.evaluate("viewer.rgba.filter((_, at) => at % 4 == 3 && !viewer.rgba[at]).length") == 499
    colour_by(page, "True instance")
    page.mouse.move(400, 200)
    page.mouse.down()
    page.mouse.move(480, 260)
    page.mouse.up()
    assert page.locator("#point").is_hidden()  # a drag is no click
    copy = visit(view, link_of(page))
    assert mast_on(copy) == pytest.approx(mast_on(page), abs=0.1)
    assert copy.locator("aside").inner_text() == page.locator("aside").inner_text()
    assert copy.evaluate(LOOK)[0] == pytest.approx(page.evaluate(LOOK)[0], rel=0.01)


def test_keys_resizing_and_a_lost_context(visit, view):
    page = visit(view, "#view=1,2,x&point=1e9&hide+label=77,a")  # a mangled link shows the usual view
    before = page.evaluate(LOOK)
    page.keyboard.press("Tab")
    assert page.evaluate("[document.activeElement.id, getComputedStyle(document.activeElement).outlineWidth]") == [
        "view",
        "2px",
    ]
    assert page.evaluate("getComputedStyle(document.querySelector('#help')).backgroundColor").startswith("rgb(")
    page.evaluate("() => (window.loss = viewer.renderer.gl.getExtension('WEBGL_lose_context')).loseContext()")
    page.locator("#message").wait_for()
    page.evaluate("loss.restoreContext()")
    page.locator("#message").wait_for(state="hidden")
    assert page.evaluate(LOOK) == before
    page.keyboard.press("ArrowLeft")
    assert page.evaluate(LOOK) != before
    page.set_viewport_size({"width": 300, "height": 900})
    across = page.evaluate("[...Array(1999).keys()].map((at) => viewer.camera.projection()(...viewer.position(at))[0])")
    assert 0 < min(across) < 60 and 240 < max(across) < 300


def test_touch_gestures(visit, view):
    page = visit(view, size=(390, 600), phone=True)
    assert "pinch" in page.locator("#help").inner_text()
    page.touchscreen.tap(*mast_on(page))
    assert page.locator("dd").first.inner_text() == "650016.125"
    (x, y), distance = mast_on(page), page.evaluate("viewer.camera.distance")
    swipe(page, [(x - 20, y), (x - 60, y)], [(x + 20, y), (x + 60, y)])
    assert page.evaluate("viewer.camera.distance") < distance / 2
    assert mast_on(page) == pytest.approx([x, y], abs=12)
    x, y = mast_on(page)
    swipe(page, [(100, 100), (100, 160)], [(250, 100), (250, 160)])
    assert mast_on(page) == pytest.approx([x, y + 60], abs=15)
    swipe(page, [(100, 200), (200, 200)])
    assert page.evaluate("[viewer.camera.azimuth, visualViewport.scale]") == pytest.approx([-1.7, 1])


def test_a_phone_without_webgl_is_told(visit, view):
    page = visit(view, size=(390, 600), phone=True, script="HTMLCanvasElement.prototype.getContext = () => null")
    assert page.get_by_text("needs WebGL 2").is_visible()


def test_found_objects_and_classes_keep_their_colours():
    by_name = {item["name"]: item for item in scene_of(cloud(), classes=CLASSES)["colourings"]}
    predicted, true = (dict(by_name[name]["entries"]) for name in ("Instance", "True instance"))
    assert len(true) == 5  # four objects, and the points whose id is the no-data value
    for mine, theirs in (
        (f"{MARKUP} #7", f"{MARKUP} #40"),
        (f"{MARKUP} #0", f"{MARKUP} #30"),
        (f"{MARKUP} #1", "roof #10"),
    ):
        assert predicted[mine] == true.pop(theirs)
    assert set(true.values()) & set(predicted.values()) == {true["no object"]}
    assert dict(by_name["Label"]["entries"])["roof"] == class_colour(2)


@pytest.mark.parametrize(
    ("crs", "step"), [("EPSG:4326", [1 / 55_597, 1 / 111_195, 1]), ("EPSG:6557+5703", [1 / 0.3048] * 2 + [1])]
)
def test_a_cube_is_drawn_as_a_cube_in_any_units(crs, step):
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * 10.0
    to_file = np.diag(scene_of(PointCloud(corners * step + [5, 60, 0], crs=crs))["toFile"])
    np.testing.assert_allclose(to_file / to_file[2], step, rtol=1e-3)


def test_the_command_subsamples_says_so_and_needs_no_other_file(labelled, capsys):
    assert main(["view", str(labelled), "--max-points", "100", "--up=-y"]) == 0
    page, printed = labelled.with_suffix(".html").read_text("utf-8"), capsys.readouterr().out
    assert "100 of 1,999 points" in printed
    assert "100 of 1,999 points" in page
    assert "<title>scan &amp; co.ply</title>" in page
    assert not re.search(r"\b(src|href)=|https?:|url\(", page)


def test_the_command_replaces_a_file_only_when_asked(labelled, tmp_path, capsys):
    page = tmp_path / "notes.html"
    page.write_text("mine")
    assert main(["view", str(labelled), "-o", str(page)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert page.read_text() == "mine"
    assert main(["view", str(labelled), "-o", str(page), "--overwrite"]) == 0
    assert "<canvas" in page.read_text("utf-8")


@pytest.mark.parametrize("arguments", [["-o", "scan.ply"], ["--label-field", "lable"], ["--max-points", "0"]])
def test_the_command_refuses_mistakes(labelled, arguments, capsys):
    assert main(["view", str(labelled), "--overwrite", *arguments]) == 2
    assert arguments[1] in capsys.readouterr().err


@pytest.mark.parametrize("count", [0, 1])
def test_clouds_without_extent_get_a_page(tmp_path, count):
    ones = np.ones(count, np.int32)
    write_cloud(tmp_path / "a.las", PointCloud(np.ones((count, 3)), {"pred_label": ones, "pred_instance": ones}))
    assert write_view(tmp_path / "a.las", tmp_path / "a.html") == f"{count} points"
