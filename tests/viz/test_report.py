import html
import json
import os
import re
import shutil
import subprocess

import pytest

from stratformer.viz import write_report
from stratformer.viz.palette import class_colour

MARKUP = "</script><img src=x><!--"
# As release 0.1.0 wrote it.
FIRST_VERSION = """{
  "format_version": 1, "split": "val", "checkpoint": "runs/a/checkpoints/best.ckpt", "protocol": "single",
  "miou": 0.5, "macc": 0.75, "oa": 0.6, "ap": 0.25, "ap50": 0.5, "ap25": 0.5, "pq": 0.4, "object_f1": 0.8,
  "iou": {"floor": 0.6, "chair": 0.4},
  "scenes": {"room": {"miou": 0.5, "macc": 0.75, "oa": 0.6, "ap": 0.25, "ap50": 0.5, "ap25": 0.5, "pq": 0.4,
    "object_f1": 0.8, "iou": {"floor": 0.6, "chair": 0.4}}},
  "details": {"note": null, "min_instance_points": 100, "sq": 0.8, "rq": 0.5, "mprec": null, "mrec": null,
    "acc": {"floor": 0.6, "chair": 0.9}, "class_ap": {"floor": null, "chair": 0.25},
    "class_ap50": {"floor": null, "chair": 0.5}, "class_pq": {"floor": 0.6, "chair": 0.2},
    "confusion": [[6, 3, 1], [1, 9, 0]]}
}"""
# A headless window cannot be as narrow as a phone, but a frame can.
MEASURE = """<iframe width="390" height="800" srcdoc="{page}"></iframe><script>onload = () => {{
  const page = frames[0].document, [name, iou] = page.querySelector("tbody tr").children;
  const seen = {{ width: page.documentElement.scrollWidth, iou: iou.getBoundingClientRect().right }};
  const scroll = page.querySelector(".scroll");
  scroll.scrollLeft = 1000;
  Object.assign(seen, {{ scrolled: scroll.scrollLeft, name: name.getBoundingClientRect().left }});
  document.body.textContent = JSON.stringify(seen);
}}</script>"""


def report(folder, metrics, confusion=None):
    write_report(folder / "report.html", metrics, confusion or metrics["details"]["confusion"], list(metrics["iou"]))
    return (folder / "report.html").read_text("utf-8")


def test_scenes_are_ranked_and_names_stay_text(tmp_path):
    scenes = {name: {"miou": miou} for name, miou in (("good", 0.9), (MARKUP, 0.1), ("bare", None))}
    metrics = {"split": MARKUP, "checkpoint": [MARKUP], "miou": 0.5, MARKUP: 7.0, "iou": {MARKUP: 0.6, "roof": None}}
    details = {"note": MARKUP, "overrides": [MARKUP], "codes": {MARKUP: 6}, "scenes": {"good": {"view": MARKUP}}}
    page = report(tmp_path, {**metrics, "scenes": scenes, "details": details}, [[6, 3, 1], [0, 0, 0]])
    assert "<img" not in page and class_colour(6) in page
    assert all(f">{share}</span>" in page for share in ("60.0", "30.0", "10.0"))
    worst = page.partition("Worst scenes")[2]
    assert worst.index(html.escape(MARKUP)) < worst.index("good") and "bare" not in worst


def test_metrics_of_the_first_version_still_give_a_report(tmp_path):
    page = report(tmp_path, json.loads(FIRST_VERSION))
    assert "<dt>object F1</dt><dd>80.0</dd>" in page and "floor taken for chair" in page and "<th>room</th>" in page


@pytest.mark.slow
def test_on_a_phone_iou_is_in_sight_and_names_stay_there(tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed")
    metrics = json.loads(FIRST_VERSION.replace("floor", "low_and_medium_vegetation_beside_the_road"))
    page = report(tmp_path, metrics, [[6 * 10**8, 3, 1], [1, 9, 0]])
    (tmp_path / "phone.html").write_text(MEASURE.format(page=html.escape(page)), "utf-8")
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *flags, "--dump-dom", (tmp_path / "phone.html").as_uri()]
    document = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=300).stdout
    seen = json.loads(re.search(r"<body>(.*)</body>", document)[1].strip())
    assert seen["width"] <= 390 and seen["iou"] < 370 and seen["scrolled"] > 0 and seen["name"] > 0
