"""Saves each example of docs/parts.md in an empty folder, and runs its commands there."""

import re
import sys
from pathlib import Path

import pytest

from tests.test_manual import BLOCK, ROOT, run

SECTIONS = (ROOT / "docs" / "parts.md").read_text(encoding="utf-8").split("\n## ")[1:]
FILE = re.compile(r"^`([\w/.]+)`\n```\w+\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0])
def test_one_module_and_one_yaml_fill_a_slot(section, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (module, code), (config, settings) = ((Path(name), text) for name, text in FILE.findall(section))
    monkeypatch.delitem(sys.modules, module.stem, raising=False)
    module.write_text(code)
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(settings)
    try:
        for line in dict(BLOCK.findall(section))["bash"].splitlines():
            run(line, monkeypatch)
    finally:
        sys.modules.pop(module.stem, None)
    (stored,) = Path("runs").glob("*/config.yaml")
    assert f"_target_: {module.stem}." in stored.read_text()
    assert stored.with_name("metrics.json").exists()
