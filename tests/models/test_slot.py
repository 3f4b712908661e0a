"""What holds for every backbone, built in or a user's own."""

import json
import pickle
import shutil
import sys

import pytest
import torch

from stratformer import PointBatch, load_model
from stratformer.cli.main import main
from stratformer.errors import InputError
from stratformer.io import read_cloud
from stratformer.losses import PanopticLoss
from stratformer.models import PanopticSegmenter, SemanticSegmenter
from stratformer.models.backbones.interface import BACKBONES
from stratformer.models.building import build_model
from stratformer.training.config.command import compose
from stratformer.training.config.overrides import options
from tests.checkpoint.scans import PANOPTIC, SIZES, train, write_scans
from tests.models import own_parts
from tests.models.scenes import SERIALIZED, TINY, batch_of, logits_and_gradients, scene

MINE = {"_target_": "tests.models.own_parts.Mine", "voxel_size": 0.05, "width": 8}
LEVELLED = {
    "stratified": {"kind": "stratified", **TINY},
    **SERIALIZED,
    "own with levels": {"_target_": "tests.models.own_parts.Columns", "width": 8},
}
EVERY = {**LEVELLED, "own": MINE}
SCENES = scene(150), scene(0), scene(1), (scene(70)[0] - 7.3, scene(70)[1]), (torch.ones(9, 3), scene(9)[1]), scene(0)


def test_every_built_in_kind_is_covered():
    assert {backbone.get("kind") for backbone in EVERY.values()} == {*BACKBONES.kinds, None}


@pytest.mark.parametrize("backbone", EVERY.values(), ids=EVERY)
def test_a_backbone_serves_the_semantic_head(backbone):
    torch.manual_seed(0)
    model, batch = SemanticSegmenter(4, 5, backbone), batch_of(*SCENES)
    _, gradients = logits_and_gradients(model, batch)
    assert all(gradient is not None and gradient.isfinite().all() for gradient in gradients.values())
    assert model.block_parameters() <= gradients.keys() >= model.undecayed_parameters()

    twin = SemanticSegmenter(**json.loads(json.dumps(model.arguments)))
    twin.load_state_dict(model.state_dict())
    with torch.no_grad():
        logits, features = model.eval().with_features(batch)
        torch.testing.assert_close(model.head(features), logits)
        alone = torch.cat([twin.eval()(batch_of(one)) for one in SCENES])
        torch.testing.assert_close(alone, logits, rtol=0, atol=1e-5)
        if builder := pickle.loads(pickle.dumps(model.geometry_builder)):
            batch.geometry = builder(batch.xyz, batch.offsets)
        assert torch.equal(model(pickle.loads(pickle.dumps(batch)).to("cpu")), logits)
        with torch.autocast("cpu", torch.bfloat16):
            assert (model(batch) - logits).abs().mean() < 0.05 * logits.abs().mean()


@pytest.mark.parametrize("backbone", LEVELLED.values(), ids=LEVELLED)
def test_a_backbone_with_levels_serves_the_query_decoder(backbone):
    torch.manual_seed(0)
    model = PanopticSegmenter(4, 2, [1], backbone, {"num_queries": 4, "width": 16}, voxel_size=0.05)
    batch = batch_of(*SCENES)
    batch.instances = torch.arange(batch.num_points) % 3 - 1
    batch.labels = (batch.instances >= 0).long()
    PanopticLoss()(model(batch), batch)["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    with torch.no_grad():
        together, alone = (model.eval()(each).predictions[-1].mask_logits for each in (batch, batch_of(SCENES[0])))
    torch.testing.assert_close(together[:150], alone, rtol=0, atol=1e-3)


def test_what_a_backbone_lacks_is_named():
    with pytest.raises(InputError, match="at least two levels, but Mine has one"):
        PanopticSegmenter(4, 2, [1], MINE)
    with pytest.raises(InputError, match=r"self\.channels"):
        SemanticSegmenter(4, 2, {"_target_": "torch.nn.Identity"})
    model = SemanticSegmenter(4, 2, MINE)
    model.backbone.forward = lambda batch: batch.features
    with pytest.raises(InputError, match="Mine must return a BackboneOutput"):
        model(batch_of(scene(5)))


@pytest.mark.parametrize(
    ("experiment", "preset"),
    [("demo", preset) for preset in options("model/backbone")] + [(name, "litept") for name in options("experiment")],
)
def test_any_preset_goes_on_top_of_any_experiment(experiment, preset):
    config = compose("train", [f"experiment={experiment}", f"model/backbone={preset}"])
    alone = compose("train", [f"model/backbone={preset}", f"data.voxel_size={config['data']['voxel_size']}"])
    assert config["model"]["backbone"] == alone["model"]["backbone"]
    if experiment == "demo":
        with torch.device("meta"):
            assert len(build_model(config["model"], 3, 2, [1], 0.05).backbone.channels) > 2


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """A working folder with scans, the module `mine` and a config folder for its backbone."""
    shutil.copy(own_parts.__file__, tmp_path / "mine.py")
    (tmp_path / "conf/model/backbone").mkdir(parents=True)
    (tmp_path / "conf/model/backbone/mine.yaml").write_text("{_target_: mine.Mine, voxel_size: 0.15, width: 16}")
    write_scans(tmp_path / "scans")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("mine", None)


def test_an_own_backbone_and_loss_train_are_evaluated_and_predict(outside, capsys):
    own = "--config-dir", "conf", "model/backbone=mine", "loss._target_=mine.Tempered", "+loss.start=2.0"
    assert train("scans", "run", *own, "trainer.max_steps=40", "optimizer.lr=0.03") == 0
    path = "run/checkpoints/best.ckpt"
    (temperature,) = (value for name, value in torch.load(path)["state_dict"].items() if "temperature" in name)
    assert temperature < 1.9
    assert train("scans", "again", *own, f"init_from={path}") == 0

    del sys.modules["mine"]
    gated = {
        "allow_import=true": ["evaluate", f"checkpoint={path}", "data.root=scans", "run_dir=scores"],
        "--allow-import": ["predict", path, "scans/secret_site_2.csv", "-o", "out.ply"],
    }
    others = ["export", path, "-o", "a.ckpt"], ["view", "scans/secret_site_2.csv", "--checkpoint", path, "-o", "a.html"]
    capsys.readouterr()
    for command in (*gated.values(), *others):
        assert main(command) == 2 and "built from mine.Mine" in capsys.readouterr().err
    assert train("scans", "other", *SIZES, f"init_from={path}") == 2 and "mine.Mine" in capsys.readouterr().err
    assert main(["info", path]) == 0 and "mine.Mine" in capsys.readouterr().out and "mine" not in sys.modules

    assert all(main([*command, consent]) == 0 for consent, command in gated.items())
    assert json.loads((outside / "scores/metrics.json").read_text())["miou"] > 0.8
    fields = read_cloud("out.ply").fields
    assert (fields["pred_label"] == fields["label"]).mean() > 0.9
    model = load_model(path, allow_import=True)
    assert not model.training and model(PointBatch(*scene(7), torch.tensor([0, 7]))).shape == (7, 2)


def test_one_class_is_refused_for_a_semantic_model_and_trains_in_a_panoptic_one(outside, capsys):
    one = "data.classes=[{name:ball,codes:1,thing:true}]", "data.ignore=[0]"
    assert train("scans", "semantic", *SIZES, *one) == 2
    assert "one class has nothing to learn" in capsys.readouterr().err
    assert train("scans", "panoptic", *SIZES, *PANOPTIC, *one) == 0
    assert json.loads((outside / "panoptic/metrics.json").read_text())["miou"] == 1
