import logging

import numpy as np
import pytest
import torch

from stratformer import PointCloud, Predictor
from stratformer.errors import InputError
from stratformer.training.config.command import compose
from stratformer.training.finetuning import load_pretrained
from stratformer.training.run.build import build_checkpoint
from tests.checkpoint import scans
from tests.training.runs import SEMANTIC, TINY, Watch, train, with_callback


def fresh(*overrides):
    return build_checkpoint(compose("train", [*TINY, *overrides]))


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


def test_every_data_setting_that_differs_is_named(tmp_path, capsys):
    changes = "data.voxel_size=0.2", "data.up_axis=-z", "data.crop_points=500", "data.augment.rotate.degrees=10"
    start, root = f"init_from={scans.FORMAT1 / 'semantic.ckpt'}", scans.write_scans(tmp_path / "scans", 10)
    assert scans.train(root, tmp_path / "run", *scans.SIZES, start, *changes) == 0
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "data settings differ" in line)
    had = {"voxel_size=0.15", "up_axis=z", "crop_points=600", "batch_points=600", "augment.rotate.degrees=180"}
    assert set(line.partition("which had ")[2].split()) == {f"data.{setting}" for setting in had}


def heir(kind, classes, path):
    """What a model with these classes predicts before its first step, and what its parent does."""
    options = scans.PANOPTIC if kind == "panoptic" else ()
    target = build_checkpoint(compose("train", [*scans.RUN, *scans.SIZES, *options, f"data.classes={classes}"]))
    assert load_pretrained(target, str(scans.FORMAT1 / f"{kind}.ckpt"))
    target.save(path)
    cloud = PointCloud(scans.scan(7)[:, :3], {})
    return [Predictor(file).predict(cloud) for file in (path, scans.FORMAT1 / f"{kind}.ckpt")]


@pytest.mark.parametrize("kind", ["semantic", "panoptic"])
@pytest.mark.parametrize("more", ["", ",{name:large,codes:2,from:ball,thing:true},{name:rug,codes:3,from:floor}"])
def test_renamed_and_split_classes_start_with_their_parents_labels(kind, more, tmp_path):
    classes = f"[{{name:sphere,codes:1,from:ball,thing:true}},{{name:ground,codes:0,from:floor}}{more}]"
    child, parent = heir(kind, classes, tmp_path / "a.ckpt")
    np.testing.assert_array_equal(child.label, parent.label)
    np.testing.assert_array_equal(child.instance, parent.instance)


def test_a_merged_class_starts_from_all_its_parts(source):
    weights, path = source
    target = fresh(*SEMANTIC, "data.classes=[{name:shell,from:[floor,wall]},{name:ball,thing:true}]")
    load_pretrained(target, path)
    last, features = target.model.head[-1], torch.zeros(1, 16)
    torch.testing.assert_close(last.weight[0], weights["head.3.weight"][:2].mean(0))
    torch.testing.assert_close(last(features)[0, 0], weights["head.3.bias"][:2].logsumexp(0), rtol=0, atol=1e-3)


def test_an_origin_that_the_starting_model_lacks_is_refused(source):
    with pytest.raises(InputError, match="'ground' comes from flor, but its classes are floor"):
        load_pretrained(fresh("data.classes=[{name:ground,from:flor},{name:ball,thing:true}]"), source[1])


def test_the_report_leaves_out_what_the_starting_models_codes_meant(tmp_path, caplog):
    source, target = fresh(), fresh()
    source.run["settings"] = {"data.recode": [{"files": "sha256:0123"}], "data.passes": 2}
    target.run["settings"] = {"data.recode": None, "data.passes": 1}
    source.save(tmp_path / "source.ckpt")
    load_pretrained(target, str(tmp_path / "source.ckpt"))
    assert "data.passes=2" in caplog.text and "recode" not in caplog.text
