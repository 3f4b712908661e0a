import argparse
from pathlib import Path

import numpy as np
import pytest
import torch

from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.shipped import locate_checkpoint
from stratformer.cli.main import main
from stratformer.errors import InputError
from stratformer.models import SemanticSegmenter
from tests.inference.scans import rooms_checkpoint, survey, survey_checkpoint


@pytest.fixture(scope="module")
def survey_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "survey.ckpt"
    survey_checkpoint().save(path)
    return path


def edited(source, tmp_path, change):
    content = torch.load(source, weights_only=True)
    change(content["stratformer"])
    torch.save(content, tmp_path / "edited.ckpt")
    return tmp_path / "edited.ckpt"


@pytest.mark.parametrize("make", [survey_checkpoint, rooms_checkpoint])
def test_round_trip(make, tmp_path):
    saved = make()
    saved.run = {"torch": torch.__version__, "seed": np.int64(3), "counts": np.arange(2)}
    saved.save(tmp_path / "a.ckpt")
    random_state = torch.get_rng_state()
    loaded = Checkpoint.load(tmp_path / "a.ckpt")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert type(loaded.model) is type(saved.model) and not loaded.model.training
    torch.testing.assert_close(loaded.model.state_dict(), saved.model.state_dict(), rtol=0, atol=0)
    for part in ("preprocessing", "classes", "tiling", "dataset", "statistics", "evaluation"):
        assert getattr(loaded, part) == getattr(saved, part)
    assert loaded.instances.items() >= saved.instances.items()
    assert loaded.run == {"torch": str(torch.__version__), "seed": 3, "counts": [0, 1]}


def test_an_os_path_is_refused_when_saving(tmp_path):
    saved = survey_checkpoint()
    saved.dataset = {"root": Path("data")}
    with pytest.raises(InputError, match=r"dataset\.root is a \w*Path"):
        saved.save(tmp_path / "a.ckpt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("keep", [0, 3, 0.5, 0.99])
def test_a_cut_file(survey_model, tmp_path, keep):
    data = survey_model.read_bytes()
    (tmp_path / "a.ckpt").write_bytes(data[: keep if isinstance(keep, int) else int(keep * len(data))])
    with pytest.raises(InputError, match=r"a\.ckpt is not a checkpoint, or is damaged"):
        Checkpoint.load(tmp_path / "a.ckpt")


@pytest.mark.parametrize("content", [{"state_dict": {}}, [1], {"stratformer": 1}, {"args": argparse.Namespace()}])
def test_a_foreign_file(tmp_path, content):
    torch.save(content, tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"not a stratformer checkpoint.*stratformer import"):
        Checkpoint.load(tmp_path / "a.pth")


def test_a_missing_file_and_a_folder(survey_model):
    with pytest.raises(InputError, match="does not exist"):
        Checkpoint.load(survey_model.with_name("other.ckpt"))
    with pytest.raises(InputError, match=r"is a folder.*survey"):
        Checkpoint.load(survey_model.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.update(format_version=99), "format 99.*Upgrade"),
        (lambda content: content["model"].update(kind="future"), "'future'.*Upgrade"),
        (lambda content: content["weights"].popitem(), "weights do not fit"),
        (lambda content: content.pop("classes"), "damaged"),
    ],
)
def test_a_file_that_does_not_fit(survey_model, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        Checkpoint.load(edited(survey_model, tmp_path, change))


def test_an_own_class_is_imported_only_when_allowed(survey_model, tmp_path, monkeypatch):
    (tmp_path / "own_block.py").write_text(
        "import pathlib\npathlib.Path(__file__).with_name('imported').touch()\n"
        "from stratformer.layers.block import WindowBlock as Block\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    block = {"_target_": "own_block.Block"}
    path = edited(survey_model, tmp_path, lambda content: content["model"]["arguments"]["backbone"].update(block=block))
    with pytest.raises(InputError, match=r"own_block\.Block.*allow"):
        Checkpoint.load(path)
    assert not (tmp_path / "imported").exists()
    assert Checkpoint.load(path, allow_import=True).model.arguments["backbone"]["block"] == block
    assert (tmp_path / "imported").exists()


def test_a_flipped_bit_in_the_weights_is_noticed(survey_model, tmp_path, capsys):
    data = bytearray(survey_model.read_bytes())
    weights = max(torch.load(survey_model)["stratformer"]["weights"].values(), key=torch.numel)
    data[data.index(weights.numpy().tobytes()) + 40] ^= 1
    (tmp_path / "a.ckpt").write_bytes(data)
    survey().write(tmp_path / "in.las")
    assert main(["predict", str(tmp_path / "a.ckpt"), str(tmp_path / "in.las"), "-o", str(tmp_path / "out.las")]) == 2
    assert "damaged" in capsys.readouterr().err and not (tmp_path / "out.las").exists()


def test_a_built_in_backbone_is_stored_by_kind_however_it_was_named(tmp_path):
    saved = survey_checkpoint()
    settings = {key: value for key, value in saved.model.arguments["backbone"].items() if key != "kind"}
    saved.model = SemanticSegmenter(
        4, len(saved.classes), {"_target_": "stratformer.models.StratifiedBackbone", **settings}
    )
    saved.save(tmp_path / "a.ckpt")
    assert Checkpoint.load(tmp_path / "a.ckpt").model.arguments["backbone"] == {"kind": "stratified", **settings}


def test_the_name_of_a_shipped_model_is_never_confused_with_a_file(survey_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate_checkpoint("airborne").parent.name == "shipped"
    (tmp_path / "airborne").write_bytes(survey_model.read_bytes())
    with pytest.raises(InputError, match=r"Write \./airborne"):
        Checkpoint.load("airborne")
    assert Checkpoint.load("./airborne").classes == survey_checkpoint().classes
