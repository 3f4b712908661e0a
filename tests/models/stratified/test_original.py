"""The golden cases, and what `from_original_weights` accepts and refuses."""

import pytest
import torch

from stratformer.errors import InputError
from stratformer.models import SemanticSegmenter, from_original_weights
from stratformer.models.backbones.stratified.original import original_name
from stratformer.ops import native
from tests.models.golden import CASES, Golden
from tests.ops.geometry_cases import use_kernels


@pytest.fixture(scope="module", params=CASES)
def golden(request, shared):
    return Golden.load(shared, request.param)


@pytest.fixture(scope="module")
def s3dis(shared):
    return Golden.load(shared, "s3dis")


@pytest.mark.parametrize("kernels", ["plain", *native.ISAS])
def test_golden_case(golden, kernels, monkeypatch):
    use_kernels(kernels, monkeypatch)
    monkeypatch.setenv("STRATFORMER_BACKEND", "reference" if kernels == "plain" else "cpu")
    model, batch = golden.model(), golden.batch()
    batch.geometry = model.geometry_builder(batch.xyz, batch.offsets)

    pairs = [
        [len(level.xyz), level.windows[block % 2].pattern.num_pairs]
        for level, stage in zip(batch.geometry.levels, model.backbone.stages, strict=True)
        for block in range(len(stage.blocks))
    ]
    assert pairs == golden.arrays["pairs"].tolist()
    with torch.no_grad():
        torch.testing.assert_close(model(batch), golden.arrays["logits"], rtol=0, atol=1e-4)

    loss = torch.nn.functional.cross_entropy(model.train()(batch), golden.arrays["labels"].long(), ignore_index=-1)
    loss.backward()
    assert loss.item() == pytest.approx(golden.arrays["train_loss"].item(), abs=1e-5)
    gradients = {original_name(name, model): parameter.grad for name, parameter in model.named_parameters()}
    for name, expected in golden.gradients.items():
        assert (gradients[name] - expected).abs().max() <= 1e-3 * max(expected.abs().max(), 1e-4), name


def test_arguments_rebuild_the_model(golden):
    model = golden.model()
    rebuilt = SemanticSegmenter(**model.arguments).eval()
    rebuilt.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert torch.equal(rebuilt(golden.batch()), model(golden.batch()))


def test_takes_prefixed_names_old_spellings_and_arrays(s3dis):
    weights = {f"module.{name.replace('stem', 'item')}": value.numpy() for name, value in s3dis.weights.items()}
    random_state = torch.get_rng_state()
    model = from_original_weights(weights, **s3dis.settings)
    assert not model.training and torch.equal(random_state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), s3dis.model().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers.1.blocks.1.mlp.fc2.bias": None}, "no tensor layers.1.blocks.1.mlp.fc2.bias"),
        ({"classifier.3.weight": None}, "no tensor classifier.3.weight"),
        ({"upsamples.0.linear2.1.weight": torch.ones(32, 47)}, r"linear2.1.weight has shape \[32, 47\].*\[32, 48\]"),
        ({"layers.0.blocks.0.norm1.bias": torch.ones(16, 1)}, "norm1.bias has shape"),
        ({"layers.0.blocks.0.attn.gate": torch.ones(1)}, "no place for layers.0.blocks.0.attn.gate"),
        ({"layers.0.blocks.99999999.norm1.bias": torch.ones(16)}, "no tensor layers.0.blocks.2"),
        ({"optimizer": {"lr": 1}}, "optimizer is not a tensor"),
    ],
)
def test_weights_that_do_not_fit_name_the_tensor(s3dis, change, message):
    weights = {name: value for name, value in (s3dis.weights | change).items() if value is not None}
    with pytest.raises(InputError, match=message):
        from_original_weights(weights, **s3dis.settings)


@pytest.mark.parametrize(
    "change", [{"voxel_size": 0.02}, {"window_voxels": 5}, {"position_step": 1e-9}, {"sparse_key_scale": 0}]
)
def test_settings_are_checked_against_the_tables(s3dis, change):
    with pytest.raises(InputError, match=f"relative_pos_query_table has shape .*{next(iter(change))}="):
        from_original_weights(s3dis.weights, **s3dis.settings | change)
