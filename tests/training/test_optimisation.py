import pytest
import torch

from stratformer.errors import InputError
from stratformer.training.optimisation import Schedule
from tests.training.runs import SEMANTIC, Crash, Watch, load, same_weights, train, with_callback


def adam():
    return torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], lr=0.01)


def schedule(name, total, warmup=0.0):
    return Schedule(adam(), total, name, warmup)


def test_one_cycle_has_torchs_rates_and_momenta():
    ours, theirs = schedule("one_cycle", 50, 0.3), torch.optim.lr_scheduler.OneCycleLR(adam(), 0.01, 50, pct_start=0.3)
    for _ in range(50):
        for key in ("lr", "betas"):
            assert ours.optimizer.param_groups[0][key] == pytest.approx(theirs.optimizer.param_groups[0][key])
        for each in (ours, theirs):
            each.optimizer.step()
            each.step()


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
def test_groups_lower_the_rate_in_blocks_and_spare_norms_and_tables_the_decay(tmp_path, decay_all):
    chosen = ["optimizer=sgd", "optimizer.momentum=0.8", "optimizer.block_lr_scale=0.1", "trainer.max_steps=1"]
    assert train(tmp_path, *SEMANTIC, *chosen, f"optimizer.decay_all={decay_all}") == 0
    (state,) = load(tmp_path)["optimizer_states"]
    assert sorted({group["initial_lr"] for group in state["param_groups"]}) == pytest.approx([0.0004, 0.004])
    for group in state["param_groups"]:
        axes = {state["state"][index]["momentum_buffer"].ndim for index in group["params"]}
        assert group["momentum"] == 0.8
        assert {0.01 if decay_all or count in (2, 3) else 0 for count in axes} == {group["weight_decay"]}


OWN_PARTS = """
import torch

class Sign(torch.optim.Optimizer):
    def __init__(self, params, lr, scale):
        super().__init__(params, {"lr": lr, "scale": scale})

    def step(self, closure):
        closure()
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data -= group["lr"] * group["scale"] * weight.grad.sign()

class Linear(torch.optim.lr_scheduler.LambdaLR):
    def __init__(self, optimizer, total_steps, floor):
        super().__init__(optimizer, lambda step: max(1 - step / total_steps, floor))

class Tempered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sharpness = torch.nn.Parameter(torch.ones(()))

    def forward(self, logits, batch):
        return torch.nn.functional.cross_entropy(logits * self.sharpness, batch.labels, ignore_index=-1)
"""


def test_an_optimiser_a_schedule_and_a_loss_with_parameters_of_ones_own_train_and_resume(tmp_path):
    (tmp_path / "own_optimisation.py").write_text(OWN_PARTS)
    for group, text in (("optimizer", "Sign\nscale: 2"), ("schedule", "Linear\nfloor: 0.5")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(f"_target_: own_optimisation.{text}")
    run = [*SEMANTIC, "--config-dir", str(tmp_path), "optimizer=mine", "schedule=mine", "checkpoint_every_steps=1"]
    run += ["loss._target_=own_optimisation.Tempered"]
    assert train(tmp_path / "whole", *run, *with_callback("Watch")) == 0
    assert [step["lr"] for step in Watch.steps] == pytest.approx([0.004, 0.004 * 2 / 3, 0.002])
    moved = Watch.steps[0]["after"]["head.3.bias"] - Watch.steps[0]["before"]["head.3.bias"]
    assert moved.abs().tolist() == pytest.approx([0.008] * 5, rel=1e-3)
    (sharpness,) = [value for name, value in load(tmp_path / "whole")["state_dict"].items() if "sharpness" in name]
    assert sharpness != 1
    with pytest.raises(Crash):
        train(tmp_path / "broken", *run, *with_callback("CrashAt", step=2))
    assert train(tmp_path / "broken", *run, "resume=true") == 0
    assert same_weights(load(tmp_path / "broken"), load(tmp_path / "whole"))


def test_torchs_classes_need_no_file(tmp_path):
    chosen = ["optimizer._target_=torch.optim.RMSprop", "schedule._target_=torch.optim.lr_scheduler.ExponentialLR"]
    assert train(tmp_path, *SEMANTIC, *chosen, "schedule.gamma=0.5", *with_callback("Watch")) == 0
    assert [step["lr"] for step in Watch.steps] == pytest.approx([0.004, 0.002, 0.001])
    assert "square_avg" in load(tmp_path)["optimizer_states"][0]["state"][0]


def test_trained_weights_get_a_gentler_rate_unless_one_is_chosen(tmp_path):
    run = [*SEMANTIC, "trainer.max_steps=1", *with_callback("Watch")]
    assert train(tmp_path / "parent", *run) == 0
    run.append(f"init_from={tmp_path}/parent/checkpoints/last.ckpt")
    for number, (override, peak) in enumerate(
        [("seed=1", 0.0004), ("optimizer.lr=0.004", 0.004), ("data.features=[constant]", 0.004)]
    ):
        assert train(tmp_path / str(number), *run, override) == 0
        assert Watch.steps[0]["lr"] == pytest.approx(peak)


@pytest.mark.parametrize("settings", [{"gamma": 0.5}, {"name": "cosine", "first": 0.5}])
def test_a_setting_of_another_schedule_is_refused(settings):
    with pytest.raises(InputError, match="need schedule=step"):
        Schedule(adam(), 10, **settings)
