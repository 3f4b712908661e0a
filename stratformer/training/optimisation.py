"""AdamW with parameter groups, and schedules that are pure functions of the step."""

import math
from typing import Any

import torch
from torch import nn

from stratformer.training.settings import OptimizerSettings, ScheduleSettings

# The one-cycle constants of torch.optim.lr_scheduler.OneCycleLR, which cannot span a run of only a few steps.
_FIRST_FACTOR = 1 / 25
_LAST_FACTOR = _FIRST_FACTOR / 1e4
_MOMENTUM_SWING = 0.5  # of 1 - beta1: 0.95 to 0.85 around 0.9

_LONGEST_WARMUP = 1 / 3  # of the run, so that a warm-up given in steps leaves room in a shortened one


def build_optimizer(model: nn.Module, settings: OptimizerSettings, fused: bool) -> torch.optim.AdamW:
    """Group the parameters by whether they lie in an attention block and whether they decay."""
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            in_block = name.startswith("backbone.") and ".blocks." in name
            decays = settings.decay_all or (parameter.ndim > 1 and not name.endswith("_table"))
            groups.setdefault((in_block, decays), []).append(parameter)
    described: list[dict[str, Any]] = [
        {
            "params": parameters,
            "peak_lr": settings.lr * (settings.block_lr_scale if in_block else 1),
            "weight_decay": settings.weight_decay if decays else 0.0,
        }
        for (in_block, decays), parameters in sorted(groups.items())
    ]
    return torch.optim.AdamW(described, settings.lr, (settings.betas[0], settings.betas[1]), fused=fused or None)


class Schedule:
    """Sets an optimiser's rates for any step of a run of `total_steps`. It has no state to save or restore."""

    def __init__(self, settings: ScheduleSettings, total_steps: int) -> None:
        self.settings = settings
        self.total_steps = total_steps
        in_steps = settings.warmup >= 1
        self.warmup = min(settings.warmup, _LONGEST_WARMUP * total_steps) if in_steps else settings.warmup * total_steps

    def factor(self, step: int) -> float:
        """Return the share of the peak rate at `step`, counted from 0."""
        if self.settings.name == "one_cycle":
            floor = _FIRST_FACTOR if step + 1 < self.warmup else _LAST_FACTOR
            return floor + (1 - floor) * self._cycle(step)
        if step < self.warmup:
            return min((step + 1) / self.warmup, 1.0)
        if self.settings.name == "cosine":
            return _cosine_fall((step - self.warmup) / (self.total_steps - self.warmup))
        passed = sum(step >= round(milestone * self.total_steps) for milestone in self.settings.milestones)
        return self.settings.gamma**passed

    def apply(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        """Set the rate of each group of `build_optimizer`. One-cycle also lowers the momentum as the rate rises."""
        beta1, beta2 = optimizer.defaults["betas"]
        if self.settings.name == "one_cycle":
            beta1 = max(beta1 + _MOMENTUM_SWING * (1 - beta1) * (1 - 2 * self._cycle(step)), 0.0)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self.factor(step)
            group["betas"] = (beta1, beta2)

    def _cycle(self, step: int) -> float:
        """Rise from 0 to 1 over the warm-up, then fall to 0 at the last step."""
        peak = max(self.warmup - 1, 0)
        if step < peak:
            return 1 - _cosine_fall(step / peak)
        return _cosine_fall((step - peak) / (self.total_steps - 1 - peak)) if step > peak else 1.0


def _cosine_fall(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
