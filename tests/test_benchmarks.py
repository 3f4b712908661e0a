import json

import pytest

from tests.ops.conformance import use_backend
from tests.training.runs import ROOT, run_process


@pytest.mark.slow
def test_the_baselines_agree_with_ours_and_every_file_is_written(tmp_path, monkeypatch):
    """The figures themselves mean nothing at this size."""
    use_backend("cpu", monkeypatch)
    pytest.importorskip("fpsample")
    pytest.importorskip("matplotlib")
    options = "--points", 2000, "--only", "attention", "cross_attention", "geometry", "--skip", "flex", "scatter"
    status, output = run_process(ROOT / "scripts" / "benchmarks" / "run.py", "--out", tmp_path, *options)
    assert status == 0, output
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {"cKDTree", "padded SDPA", "edge list, plain torch"} <= {row["baseline_name"] for row in results}
    assert all(row["work"] in (tmp_path / "results.md").read_text() for row in results)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
