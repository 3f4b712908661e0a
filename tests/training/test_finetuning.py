import logging

import pytest
import torch
from omegaconf import OmegaConf

from stratformer.cli._hydra import compose
from stratformer.errors import InputError
from stratformer.training.finetuning import load_pretrained
from stratformer.training.run.build import build_checkpoint
from tests.training.runs import SEMANTIC, TINY, Watch, train, with_callback


def fresh(*overrides):
    return build_checkpoint(OmegaConf.to_container(compose("train", [*TINY, *overrides]), resolve=True))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    checkpoint, path = fresh(), tmp_path_factory.mktemp("source") / "source.ckpt"
    with torch.no_grad():
        for parameter in checkpoint.model.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
    checkpoint.save(path)
    return checkpoint.model.state_dict(), str(path)


def changed(target, weights):
    ours = target.model.state_dict()
    return [name for name in ours if name not in weights or not torch.equal(ours[name], weights[name])]


def test_rows_follow_their_classes_and_the_report_says_what_is_new(source, caplog):
    weights, path = source
    target = fresh("data.classes=[wall,{name:ball,thing:true},{name:chair,thing:true}]")
    with caplog.at_level(logging.INFO, "stratformer"):
        load_pretrained(target, path)
    ours, differing = target.model.state_dict(), changed(target, weights)
    assert len(differing) == 4 and all(name in caplog.text for name in differing)
    assert "new classes: chair" in caplog.text
    for name in differing:
        mine, theirs = ([0, 2], [2, 3]) if name.startswith("decoder.") else ([0, 1], [1, 4])  # things, "no object"
        assert torch.equal(ours[name][mine], weights[name][theirs])


def test_other_features_of_the_same_width_get_a_new_first_layer(source, caplog):
    weights, path = source
    target = fresh("data.features=[normals,constant]")
    with caplog.at_level(logging.INFO, "stratformer"):
        load_pretrained(target, path)
    (name,) = changed(target, weights)
    assert "stem" in name and name in caplog.text and "input features differ" in caplog.text


def test_kernel_points_follow_the_voxel_size(source):
    target = fresh("data.voxel_size=0.5")
    before = {name: tensor.clone() for name, tensor in target.model.state_dict().items() if "kernel_points" in name}
    load_pretrained(target, source[1])
    assert before and set(changed(target, source[0])) == set(before)
    torch.testing.assert_close({name: target.model.state_dict()[name] for name in before}, before)


@pytest.mark.parametrize("override", ["channels=[32,32]", "depths=[1,2]"])
def test_a_backbone_that_does_not_fit_is_refused_with_the_remedy(source, override):
    with pytest.raises(InputError, match=rf"model.backbone.{override.partition('=')[0]}=\["):
        load_pretrained(fresh(f"model.backbone.{override}"), source[1])


def test_a_run_starts_from_the_given_weights(source, tmp_path, capsys):
    weights, path = source
    assert train(tmp_path, *SEMANTIC, f"init_from={path}", "trainer.max_steps=1", *with_callback("Watch")) == 0
    assert all(torch.equal(tensor, weights[name]) for name, tensor in Watch.steps[0]["before"].items())
    assert "not used" in capsys.readouterr().err
