"""The released files, as miniatures saved in their form."""

from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch

from stratformer import PointCloud, Predictor
from stratformer.checkpoint.format import Checkpoint
from stratformer.cli.main import main
from stratformer.models import SemanticSegmenter
from stratformer.models.backbones.serialized.pointcept import pointcept_name
from stratformer.models.backbones.serialized.releases import RELEASES
from tests.checkpoint.scans import scan, train, write_scans
from tests.models.scenes import batch_of, scene

ENCODER = [f"model.backbone.{size}" for size in ("channels=[16,32]", "depths=[2,2]", "heads=[1,2]")]
SIZES = [*ENCODER, *(f"model.backbone.decoder_{size}" for size in ("channels=[16]", "depths=[2]", "heads=[1]"))]


def miniature(variant, in_channels, classes, voxel_size, **changes):
    width = 18 if variant in ("litept", "utonia") else 16
    backbone = {"kind": "serialized", "variant": variant, "voxel_size": voxel_size, "heads": [1, 2]}
    backbone |= {"channels": [width, 2 * width], "depths": [2, 2]}
    if variant not in ("sonata", "utonia"):
        backbone |= {"decoder_channels": [width], "decoder_depths": [2 * (variant != "litept")], "decoder_heads": [1]}
    torch.manual_seed(0)
    model = SemanticSegmenter(in_channels, classes, backbone | changes).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model, {pointcept_name(name, variant): tensor for name, tensor in model.state_dict().items()}


def save_training_state(path, weights):
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    prefixed = ((f"module.{'' if 'seg_head' in name else 'backbone.'}{name}", value) for name, value in weights.items())
    extras = {"scheduler": {"anneal_func": scheduler._annealing_cos}, "scaler": defaultdict(dict, a={"b": 1})}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"epoch": 99, "state_dict": OrderedDict(prefixed), "best_metric_value": np.float64(0.7), **extras}, path)


def save_encoder(folder, name, weights, with_head=True):
    config = {"enc_num_head": (1, 2), "enc_patch_size": (24, 24), "order": ("z", "z-trans", "hilbert", "hilbert-trans")}
    head = {key: value for key, value in weights.items() if key.startswith("seg_head")}
    encoder = {key: value for key, value in weights.items() if key not in head} | {
        "embedding.mask_token": torch.ones(1)
    }
    torch.save({"config": config | {"stride": (2,), "rope_base": 10}, "state_dict": encoder}, folder / f"{name}.pth")
    if with_head:
        torch.save({"config": {}, "state_dict": head}, folder / f"{name}_linear_prob_head_sc.pth")
    return folder / f"{name}.pth"


def imported(source, folder, *flags):
    assert main(["import", str(source), "-o", str(folder / "out.ckpt"), *flags]) == 0
    return Checkpoint.load(folder / "out.ckpt")


def assert_same_logits(model, expected):
    batch = batch_of((scene(300)[0], torch.randn(300, expected.arguments["in_channels"])))
    torch.testing.assert_close(model(batch), expected(batch))


def room():
    xyz = scan(0)[:, :3] / 4
    colours = np.random.default_rng(0).integers(256, size=(3, len(xyz)), dtype=np.uint8)
    return PointCloud(xyz, dict(zip(("red", "green", "blue", "intensity"), [*colours, colours[0]], strict=True)))


@pytest.mark.parametrize(
    ("name", "sizes", "changes", "first_feature"),
    [
        ("scannet-semseg-pt-v3m1-0-base", ("ptv3_2023", 6, 20, 0.02), {}, "signed_colour"),
        ("scannet200-semseg-pt-v3m1-0-base", ("ptv3_2023", 6, 200, 0.02), {}, "signed_colour"),
        ("s3dis-semseg-pt-v3m1-0-rpe", ("ptv3_rpe", 6, 13, 0.02), {"patch_size": 128}, "signed_colour"),
        ("nuscenes-semseg-pt-v3m1-0-base", ("ptv3_2023", 4, 16, 0.05), {}, {"kind": "xyz", "origin": "file"}),
        ("scannet-semseg-litept-small-v1m1", ("litept", 6, 20, 0.02), {"attention_levels": [1]}, "colour"),
    ],
)
def test_a_trained_release_gets_its_wiring_and_labels_a_room(tmp_path, capsys, name, sizes, changes, first_feature):
    model, weights = miniature(*sizes, **changes)
    save_training_state(tmp_path / name / "model/model_best.pth", weights)
    checkpoint = imported(tmp_path / name / "model/model_best.pth", tmp_path)
    assert "MIT" in capsys.readouterr().out and checkpoint.preprocessing.features[0] == first_feature
    assert_same_logits(checkpoint.model, model)
    assert set(Predictor(tmp_path / "out.ckpt").predict(room()).label) <= set(checkpoint.classes.output_codes)


def test_a_renamed_file_is_not_guessed_at(tmp_path, capsys):
    model, weights = miniature("ptv3", 6, 20, 0.02)
    save_training_state(tmp_path / "mine.pth", weights)
    assert main(["import", str(tmp_path / "mine.pth"), "-o", str(tmp_path / "out.ckpt")]) == 2
    assert "--recipe" in capsys.readouterr().err
    assert_same_logits(imported(tmp_path / "mine.pth", tmp_path, "--recipe", "scannet_ptv3", *SIZES).model, model)


@pytest.mark.parametrize(("name", "variant"), [("facebook/sonata", "sonata"), ("Pointcept/Utonia", "utonia")])
def test_an_encoder_is_fetched_by_name_with_its_head(tmp_path, capsys, monkeypatch, name, variant):
    hub = pytest.importorskip("huggingface_hub")
    model, weights = miniature(variant, 9, 20, 0.02, patch_size=24)
    save_encoder(tmp_path, variant, weights)
    monkeypatch.setattr(hub, "hf_hub_download", lambda repository, file: {name: tmp_path / file}[repository])
    checkpoint = imported(name, tmp_path)
    assert "CC-BY-NC-4.0" in capsys.readouterr().out and checkpoint.classes.names[:2] == ("wall", "floor")
    assert_same_logits(checkpoint.model, model)
    assert (Predictor(tmp_path / "out.ckpt").predict(PointCloud(room().xyz, {})).label > 0).all()


@pytest.mark.parametrize(
    "name", [name for name, release in RELEASES.items() if release.variant in ("sonata", "utonia")]
)
def test_every_encoder_imports_without_a_head(tmp_path, name):
    file = save_encoder(tmp_path, "renamed", miniature(RELEASES[name].variant, 9, 20, 0.02)[1], with_head=False)
    assert imported(file, tmp_path, "--recipe", name).run["encoder_only"]


def test_weights_that_fit_another_wiring_are_refused_as_init_from(tmp_path, capsys):
    name = "scannet-semseg-pt-v3m1-0-base"
    save_training_state(tmp_path / "a.pth", miniature("ptv3_2023", 6, 20, 0.02)[1])
    imported(tmp_path / "a.pth", tmp_path, "--recipe", name)
    start = "model/backbone=ptv3", *SIZES, f"init_from={tmp_path / 'out.ckpt'}"
    assert train(write_scans(tmp_path / "scans"), tmp_path / "run", *start) == 2
    assert "model.backbone.variant=ptv3_2023" in capsys.readouterr().err


def test_fine_tuning_can_give_an_encoder_a_decoder(tmp_path, capsys):
    before = imported(save_encoder(tmp_path, "sonata_small", miniature("sonata", 9, 20, 0.02)[1], False), tmp_path)
    start = "model/backbone=sonata", *SIZES, f"init_from={tmp_path / 'out.ckpt'}", "optimizer.lr=1e-12"
    root = write_scans(tmp_path / "scans")
    assert train(root, tmp_path / "frozen", *start, "+model.freeze=backbone") == 2
    assert "cannot have parts" in capsys.readouterr().err
    assert train(root, tmp_path / "run", *start) == 0
    after = Checkpoint.load(tmp_path / "run/checkpoints/last.ckpt").model.backbone
    torch.testing.assert_close(after.encoder.state_dict(), before.model.backbone.encoder.state_dict())
    assert len(after.decoder) == 1


def test_a_frozen_encoder_trains_only_its_head_and_needs_its_own_features(tmp_path, capsys):
    before = imported(save_encoder(tmp_path, "sonata_small", miniature("sonata", 9, 20, 0.02)[1], False), tmp_path)
    probe = "model/backbone=sonata", *ENCODER, f"init_from={tmp_path / 'out.ckpt'}", "+model.freeze=backbone"
    root = write_scans(tmp_path / "scans")
    assert train(root, tmp_path / "wrong", *probe) == 2
    (remedy,) = (word for word in capsys.readouterr().err.split("'") if word.startswith("data.features="))
    assert train(root, tmp_path / "run", *probe, remedy) == 0
    after = Checkpoint.load(tmp_path / "run/checkpoints/last.ckpt")
    torch.testing.assert_close(after.model.backbone.state_dict(), before.model.backbone.state_dict(), rtol=0, atol=0)
    assert [parent["name"] for parent in after.lineage] == ["out.ckpt", "sonata_small"] and len(after.classes) == 2
    assert after.run["licence"].startswith("CC-BY-NC")
