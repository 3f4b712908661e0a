"""The golden cases: outputs of the authors' code on small random weights."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stratformer import PointBatch
from stratformer.errors import InputError
from stratformer.models import from_pointcept_weights
from stratformer.models.backbones.serialized.pointcept import pointcept_name
from stratformer.models.backbones.serialized.variants import VARIANTS


def golden(shared, variant):
    with np.load(shared / "golden" / f"serial_{variant}.npz") as file:
        case = dict(file)
    weights = {name.removeprefix("weights/"): value for name, value in case.items() if name.startswith("weights/")}
    xyz, features = torch.from_numpy(case["xyz"]), torch.from_numpy(case["features"])
    return case, weights, json.loads(str(case["config"])), PointBatch(xyz, features, torch.tensor([0, len(xyz)]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_the_authors(shared, variant):
    case, weights, config, batch = golden(shared, variant)
    logits = from_pointcept_weights(weights, **config)(batch)
    torch.testing.assert_close(logits, torch.from_numpy(case["logits"]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("variant", ["ptv3", "sonata", "litept"])
def test_loss_and_gradients_are_the_authors(shared, variant):
    case, weights, config, batch = golden(shared, variant)
    model = from_pointcept_weights(weights, **config).train()
    loss = F.cross_entropy(model(batch), torch.from_numpy(case["labels"]).long(), ignore_index=-1)
    loss.backward()
    assert loss.item() == pytest.approx(float(case["train_loss"]), abs=1e-4)
    ours = {pointcept_name(name, variant): parameter.grad for name, parameter in model.named_parameters()}
    for name in (name for name in case if name.startswith("grads/")):
        expected, found = torch.from_numpy(case[name]), ours[name.removeprefix("grads/").removeprefix("backbone.")]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * expected.abs().max())


def test_layer_scale_multiplies_each_branch(shared):
    _, weights, config, batch = golden(shared, "sonata")
    weights = {name: torch.from_numpy(value).float() for name, value in weights.items()}
    scaled, gains = dict(weights), {}
    for name in weights:
        for layer, gain in ((".attn.proj.weight", ".ls1.0.gamma"), (".mlp.0.fc2.weight", ".ls2.0.gamma")):
            if name.endswith(layer):
                gamma = gains[name.replace(layer, gain)] = torch.linspace(0.2, 1, len(weights[name]))
                bias = name.replace("weight", "bias")
                scaled[name], scaled[bias] = weights[name] * gamma[:, None], weights[bias] * gamma
    torch.testing.assert_close(*(from_pointcept_weights(each, **config)(batch) for each in (scaled, weights | gains)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"patch_size": 1024}, "rpe_table has shape .*patch_size=1024"),
        ({"variant": "ptv3"}, "no place for .*rpe_table"),
        ({"variant": "sonata"}, "no tensor embedding.stem.linear.weight"),
        ({"variant": "concerto"}, "variant must be one of"),
        ({"heads": [1, 2]}, "one entry per level"),
    ],
)
def test_settings_that_do_not_fit_are_named(shared, change, message):
    _, weights, config, _ = golden(shared, "ptv3_rpe")
    with pytest.raises(InputError, match=message):
        from_pointcept_weights(weights, **config | change)
