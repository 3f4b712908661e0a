import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from stratformer.cli.main import main
from stratformer.data.classes import ClassMap
from stratformer.io import PointCloud, write_cloud
from stratformer.viz import write_view

MARKUP = "</script><img src=x><!--"
CLASSES = ClassMap.from_dict(
    {"classes": [{"name": MARKUP, "codes": [1, 3]}, {"name": "roof", "codes": 2}], "ignore": 9}
)
# Uses the page as a person would, and leaves what it saw in the document.
VISIT = """<script>
const look = () => {
  viewer.draw();
  const gl = viewer.renderer.gl, pixels = new Uint8Array(4 * gl.canvas.width * gl.canvas.height);
  gl.readPixels(0, 0, gl.canvas.width, gl.canvas.height, gl.RGBA, gl.UNSIGNED_BYTE, pixels);
  const words = new Uint32Array(pixels.buffer);
  return {
    drawn: words.filter((word) => word !== words[0]).length / words.length,
    picture: words.reduce((hash, word) => (hash * 31 + word) % 1000000007, 0),
    legend: [...document.querySelectorAll("#legend button")].map((row) => row.textContent),
  };
};
const seen = { first: look() }, canvas = byId("view");
for (const button of byId("colourings").children) { button.click(); seen[button.textContent] = look(); }
canvas.dispatchEvent(new PointerEvent("pointerdown", { clientX: 0 }));
window.dispatchEvent(new PointerEvent("pointermove", { clientX: 90, buttons: 1 }));
seen.orbited = look();
canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: 400 }));
seen.zoomed = look();
viewer.show("Label");
document.querySelector("#legend button").click();
seen.hidden = look();
const textContent = JSON.stringify({ seen, images: document.images.length });
document.body.replaceChildren(element("pre", { textContent }));
</script>"""


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    rng = np.random.default_rng(0)
    xyz = rng.random((2000, 3)) * [20, 20, 2] + [650_000, 6_860_000, 0]
    xyz[0] = np.nan
    fields = {
        "label": np.repeat([1, 3, 2, 9], 500),
        "pred_label": np.repeat([1, 1, 1, 2], 500),
        "pred_instance": np.repeat([-1, 0, 1, 2], 500),
        "pred_score": rng.random(2000),
        "rgb": rng.random((2000, 3)),
    }
    path = tmp_path_factory.mktemp("view") / "scan & co.ply"
    write_cloud(path, PointCloud(xyz, fields))
    return path


def visit(page, profile):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed")
    page.write_text(page.read_text("utf-8").replace("</body>", VISIT + "</body>"), "utf-8")
    flags = ["--headless", "--disable-gpu", "--enable-unsafe-swiftshader", "--no-first-run", "--window-size=700,400"]
    flags += ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *flags, f"--user-data-dir={profile}", "--dump-dom", page.as_uri()]
    document = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=300).stdout
    return json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", document)[1]))


@pytest.mark.slow
def test_the_viewer_draws_and_responds_in_a_browser(labelled, tmp_path):
    write_view(labelled, tmp_path / "page.html", classes=CLASSES)
    result = visit(tmp_path / "page.html", tmp_path / "profile")
    seen = result["seen"]
    assert seen.pop("first") == seen["Prediction"]
    assert list(seen)[:7] == ["RGB", "Label", "Prediction", "Error", "Instance", "Score", "Height"]
    assert all(0.01 < look["drawn"] < 0.9 for look in seen.values())
    assert len({look["picture"] for look in seen.values()}) == len(seen)
    assert seen["hidden"]["drawn"] < seen["zoomed"]["drawn"] < seen["orbited"]["drawn"]
    assert seen["Label"]["legend"] == [f"{MARKUP}50.0%", "roof25.0%", "ignored25.0%"]
    assert seen["Error"]["legend"] == ["correct50.0%", "wrong25.0%", "not scored25.0%"]
    assert result["images"] == 0


def test_the_command_subsamples_says_so_and_needs_no_other_file(labelled, capsys):
    assert main(["view", str(labelled), "--max-points", "100", "--up=-y"]) == 0
    page, printed = labelled.with_suffix(".html").read_text("utf-8"), capsys.readouterr().out
    assert "100 of 1,999 points" in printed
    assert "100 of 1,999 points" in page
    assert "<title>scan &amp; co.ply</title>" in page
    assert not re.search(r"\b(src|href)=|https?:|url\(", page)


@pytest.mark.parametrize("arguments", [["-o", "scan.ply"], ["--label-field", "lable"], ["--max-points", "0"]])
def test_the_command_refuses_mistakes(labelled, arguments, capsys):
    assert main(["view", str(labelled), *arguments]) == 2
    assert arguments[1] in capsys.readouterr().err


@pytest.mark.parametrize("count", [0, 1])
def test_clouds_without_extent_get_a_page(tmp_path, count):
    write_cloud(tmp_path / "a.las", PointCloud(np.ones((count, 3)), {"pred_label": np.ones(count, np.int32)}))
    assert write_view(tmp_path / "a.las", tmp_path / "a.html") == f"{count} points"
