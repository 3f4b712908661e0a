import pytest

from stratformer.cli.main import main
from tests.inference.scans import survey, survey_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.ckpt"
    survey_checkpoint().save(path)
    return str(path)


@pytest.fixture
def predict(model, tmp_path, monkeypatch):
    """Runs the command in a folder that holds scans/a.las, scans/b [é].laz and scans/sub/a.las."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans" / "sub").mkdir(parents=True)
    for seed, name in enumerate(["a.las", "b [é].laz", "sub/a.las"]):
        survey(60, seed, side=3).write(tmp_path / "scans" / name)
    return lambda *arguments, model=model: main(["predict", model, *arguments, "--quiet"])
