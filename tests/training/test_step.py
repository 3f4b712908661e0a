"""What one optimiser step does: accumulation, clipping, and skipping what is not finite."""

import pytest
import torch

from stratformer.training.module import SegmentationModule
from tests.training.runs import FOUR_UNEQUAL_SCENES, SEMANTIC, Watch, load, train, with_callback


def test_accumulation_gives_the_gradient_of_the_joined_batch(tmp_path):
    steps = []
    for count in (1, 4):
        assert train(tmp_path / str(count), *FOUR_UNEQUAL_SCENES, f"trainer.accumulate_grad_batches={count}") == 0
        steps += Watch.steps
    joined, split = steps
    assert len(joined["batches"]) == 1 and len({len(batch.xyz) for batch in split["batches"]}) == 4
    torch.testing.assert_close(split["outputs"]["loss"], joined["outputs"]["loss"])
    torch.testing.assert_close(split["gradients"], joined["gradients"], rtol=1e-4, atol=1e-5)


def test_gradients_are_clipped_and_their_norm_is_reported_before_that(tmp_path, monkeypatch):
    clipped, step = [], torch.optim.AdamW.step

    def measure(optimizer, closure):
        closure()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        clipped.append(torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters]))
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", measure)
    assert (
        train(tmp_path, *SEMANTIC, "trainer.max_steps=1", "trainer.gradient_clip_val=0.01", *with_callback("Watch"))
        == 0
    )
    norm = torch.nn.utils.get_total_norm(Watch.steps[0]["gradients"].values())
    assert Watch.steps[0]["outputs"]["gradient_norm"] == pytest.approx(norm) and norm > 0.02
    assert clipped == [pytest.approx(0.01, rel=1e-3)]


@pytest.mark.parametrize(("model", "gradient"), [("panoptic", False), ("mask3d", False), ("semantic", True)])
def test_a_non_finite_step_changes_nothing_and_names_its_scenes(tmp_path, capsys, model, gradient):
    poison = with_callback("Poison", steps=[1], gradient=gradient)
    assert train(tmp_path, f"model={model}", *poison, *with_callback("Watch")) == 0
    assert [step["outputs"]["skipped"] for step in Watch.steps] == [0, 1, 0]
    torch.testing.assert_close(Watch.steps[1]["after"], Watch.steps[1]["before"], rtol=0, atol=0)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "non-finite" in line]
    assert Watch.steps[1]["batches"][-1].names[0] in warning
    final = load(tmp_path)
    assert final["global_step"] == 3 and all(tensor.isfinite().all() for tensor in final["state_dict"].values())
    assert max(state["step"] for state in final["optimizer_states"][0]["state"].values()) == 2


def test_a_run_that_stays_non_finite_stops(tmp_path, capsys):
    assert train(tmp_path, *SEMANTIC, "trainer.max_steps=50", *with_callback("Poison", steps=list(range(50)))) == 2
    assert "last 20 steps were all non-finite" in capsys.readouterr().err


def test_running_out_of_memory_names_the_setting(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(SegmentationModule, "forward", lambda self, batch: torch.empty(2**60, dtype=torch.uint8))
    assert train(tmp_path, *SEMANTIC) == 2
    assert "data.batch_points" in capsys.readouterr().err
