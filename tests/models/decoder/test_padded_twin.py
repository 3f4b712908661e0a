import copy

import pytest
import torch

from stratformer.losses import PanopticLoss
from stratformer.ops.scenes import scene_of_rows
from tests.models.decoder.padded import PaddedDecoder
from tests.models.decoder.tiny import RECIPES, batch_of, loss_settings, scene, tiny_model

SIZES = [(300, 4, 60), (20, 150), (90,), (35, 200, 1, 70)]  # two of them have fewer points than queries


def twins(recipe, dtype):
    model = tiny_model(**RECIPES[recipe]).to(dtype)
    twin = copy.deepcopy(model)
    twin.decoder = PaddedDecoder(twin.decoder)
    return model, twin, PanopticLoss(**loss_settings(model))


@pytest.mark.parametrize("recipe", ["default", "mask3d", "learned"])
def test_outputs_and_gradients_equal_those_with_padding(recipe):
    model, twin, criterion = twins(recipe, torch.float32)
    batch = batch_of(*map(scene, SIZES[0]), model=model)
    ours, theirs = model(batch), twin(batch)
    assert torch.equal(ours.used, theirs.used)
    assert len(ours.predictions) == 2 * model.decoder.settings.rounds + 1
    used_by_row = ours.used[scene_of_rows(batch.offsets, batch.num_points)]
    for one, other in zip(ours.predictions, theirs.predictions, strict=True):
        torch.testing.assert_close(one.class_logits[ours.used], other.class_logits[ours.used], rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(one.mask_logits[used_by_row], other.mask_logits[used_by_row], rtol=1e-4, atol=1e-5)

    criterion(ours, batch)["loss"].backward()
    criterion(theirs, batch)["loss"].backward()
    for (name, one), other in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert (one.grad - other.grad).abs().max() <= 1e-3 * other.grad.abs().max() + 1e-5, name


# A mask logit that crosses 0 changes who attends to whom, so rounding errors grow from step to step. Float64 keeps
# them far below that; the float32 test above covers the compiled kernel.
@pytest.mark.parametrize("recipe", ["default", "mask3d"])
def test_twenty_training_steps_follow_the_loss_curve_with_padding(recipe):
    *models, criterion = twins(recipe, torch.float64)
    batches = [batch_of(*map(scene, sizes), model=models[0]) for sizes in SIZES]
    curves = []
    for model in models:
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
        for step in range(20):
            batch = batches[step % len(batches)]
            losses.append(criterion(model(batch), batch)["loss"])
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach())
    torch.testing.assert_close(*curves, rtol=1e-5, atol=0)
    assert curves[0][-4:].mean() < 0.9 * curves[0][:4].mean()
