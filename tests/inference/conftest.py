import pytest

from tests.inference.scans import rooms_checkpoint, survey_checkpoint


@pytest.fixture(scope="session")
def survey_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "survey, [é].ckpt"
    survey_checkpoint().save(path)
    return path


@pytest.fixture(scope="session")
def rooms_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "rooms.ckpt"
    rooms_checkpoint().save(path)
    return path


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Makes a few thousand points take the path of a huge file: many blocks and pages, all on disk."""
    monkeypatch.setattr("stratformer.inference.tiles.blocks.POINTS_PER_BLOCK", 400)
    monkeypatch.setattr("stratformer.inference.tiles.spool._BYTES_IN_MEMORY", 1)
    for module in ("tiles.spool", "tiles.voting", "instances.merging", "predictor"):
        monkeypatch.setattr(f"stratformer.inference.{module}.ROWS_PER_PAGE", 700)
    monkeypatch.setattr("stratformer.evaluation.scenes.ROWS_PER_PAGE", 700)
