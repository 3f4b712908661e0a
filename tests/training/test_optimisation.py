import pytest
import torch

from stratformer.models.semantic import SemanticSegmenter
from stratformer.training.optimisation import Schedule, build_optimizer
from stratformer.training.settings import OptimizerSettings, ScheduleSettings


def schedule(name, total, warmup=0.0):
    return Schedule(ScheduleSettings(name, warmup, [0.6, 0.8], 0.1), total)


def optimizer_of(model, decay_all=False):
    return build_optimizer(model, OptimizerSettings(0.01, 0.1, 0.05, decay_all, [0.9, 0.999]), fused=True)


def test_one_cycle_has_torchs_rates_and_momenta():
    ours, theirs = (optimizer_of(torch.nn.Linear(2, 2, bias=False)) for _ in range(2))
    reference = torch.optim.lr_scheduler.OneCycleLR(theirs, max_lr=0.01, total_steps=50, pct_start=0.3)
    for step in range(50):
        schedule("one_cycle", 50, 0.3).apply(ours, step)
        for key in ("lr", "betas"):
            assert ours.param_groups[0][key] == pytest.approx(theirs.param_groups[0][key])
        theirs.step()
        reference.step()


def test_the_step_schedule_warms_up_then_falls_at_its_milestones():
    factors = [schedule("step", 100, warmup=4).factor(step) for step in (0, 1, 3, 59, 60, 79, 80, 99)]
    assert factors == pytest.approx([0.25, 0.5, 1, 1, 0.1, 0.1, 0.01, 0.01])


def test_cosine_falls_from_the_end_of_the_warm_up():
    assert [schedule("cosine", 110, warmup=10).factor(step) for step in (4, 10, 60)] == pytest.approx([0.5, 1, 0.5])


@pytest.mark.parametrize("name", ["one_cycle", "cosine", "step"])
@pytest.mark.parametrize("warmup", [0, 0.1, 0.5, 3000])
def test_a_run_of_any_length_gets_near_the_peak_rate(name, warmup):
    for total in (1, 2, 3, 10, 11, 60):
        factors = [schedule(name, total, warmup).factor(step) for step in range(total)]
        assert min(factors) > 0 and 0.5 < max(factors) <= 1


@pytest.mark.parametrize("decay_all", [False, True])
def test_groups_lower_the_rate_in_blocks_and_spare_norms_and_tables_the_decay(decay_all):
    model = SemanticSegmenter(3, 2, {"voxel_size": 0.1, "channels": [16, 16], "depths": [1, 1], "heads": [1, 1]})
    optimizer = optimizer_of(model, decay_all)
    schedule("step", 10).apply(optimizer, 0)
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    blocks = [module for module in model.modules() if type(module).__name__.endswith("Block")]
    in_blocks = {p for block in blocks if hasattr(block, "attention") for p in block.parameters()}
    assert in_blocks and set(groups) == set(model.parameters())
    for parameter, group in groups.items():
        assert group["lr"] == pytest.approx(0.001 if parameter in in_blocks else 0.01)
        assert group["weight_decay"] == (0.05 if decay_all or parameter.ndim in (2, 3) else 0)
