"""Runs the commands and examples of the README and the manual, page by page, and follows their links."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from scripts import reference
from stratformer.cli.main import main
from tests.training.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Other tests run these pages' commands, on miniatures of their data sets or in a folder of their own.
RUN_ELSEWHERE = {"benchmarks.md", "few-scans.md", "parts.md"}
BLOCK = re.compile(r"^```(bash|console|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def lay_out_real_scans(shared):
    """The folders that `console` blocks speak of, with few files each."""
    for target, source in {
        "survey/train": "lidarhd/train/town_nw.laz",
        "survey/val": "lidarhd/val/forest.laz",
        "survey/test": "lidarhd/val/town_ne.laz",
        "DIR/train": "mosd/train/learn00.ply",
        "DIR/val": "mosd/val/learn14.ply",
        "DIR/test": "mosd/val/learn15.ply",
    }.items():
        Path(target).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(shared / "data" / source, Path(target, Path(source).name))
    Path("new").mkdir(exist_ok=True)
    for tile in ("tile.laz", "new/tile.laz"):
        shutil.copyfile("survey/val/forest.laz", tile)


def shortened(words):
    """Training takes two steps, on few rooms, and is logged to a file unless the command says otherwise."""
    if "train" not in words[:2] and "scripts/train.py" not in words:
        return words
    words = [word for word in words if not re.fullmatch(r"trainer\.max_steps=\d\d+", word)]
    given = {word.partition("=")[0] for word in words}
    defaults = {"trainer.max_steps": 2, "logger": "csv", "loader.workers": 0}
    if "experiment=demo" in words:
        defaults |= {"data.dataset.train_rooms": 4, "data.dataset.held_out_rooms": 1}
    return [*words, *(f"{key}={value}" for key, value in defaults.items() if key not in given)]


def run(line, monkeypatch):
    program, *arguments = shortened(shlex.split(line.removeprefix("$ "), comments=True))
    if arguments[:2] == ["-m", "pip"]:  # Installing is the subject of test_build.py.
        return
    if program == "stratformer":
        assert main(arguments) == 0, line
    else:
        assert program == "python", f"no way to run: {line}"
        as_module = arguments[0] == "-m"
        monkeypatch.setattr(sys, "argv", arguments[as_module:])
        try:
            (runpy.run_module if as_module else runpy.run_path)(sys.argv[0], run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, line


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.name not in RUN_ELSEWHERE], ids=lambda page: page.name
)
def test_commands_and_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    for folder in ("scripts", "examples"):
        shutil.copytree(ROOT / folder, folder)
    names = {}
    for language, text in sorted(blocks(page), key=lambda block: block[0] == "console"):
        if language == "python":
            exec(compile(text, str(page), "exec"), names)
            continue
        if language == "console":
            lay_out_real_scans(request.getfixturevalue("shared"))
        for line in filter(str.strip, text.replace("\\\n", " ").splitlines()):
            run(line, monkeypatch)


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "Run `make reference`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]
