"""The optimiser and schedule slots. Both take torch's own interfaces, so any class of `torch.optim` fits."""

import inspect
import math
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stratformer.errors import InputError
from stratformer.models.semantic import SemanticSegmenter
from stratformer.settings import Fraction, NonNegative, Positive, checked, require
from stratformer.slots import Slot
from stratformer.training.settings import Config, GroupSettings, Settings, without

_INHERITED = {"betas": [0.9, 0.999], "name": "one_cycle", "warmup": 0.1, "milestones": [0.6, 0.8], "gamma": 0.1}
_OPTIMIZERS = Slot("optimizer", {"adamw": "torch.optim:AdamW", "sgd": "torch.optim:SGD"}, "adamw", _INHERITED)
_SCHEDULES = Slot("schedule", {"builtin": f"{__name__}:Schedule"}, "builtin", _INHERITED)
_MOMENTUM_SWING = 0.5  # of 1 - beta1: 0.95 to 0.85 around 0.9
_MILESTONES, _GAMMA, _FIRST, _LAST = (0.6, 0.8), 0.1, 1 / 25, 1 / 25 / 1e4
_LONGEST_WARMUP = 1 / 3  # of the run, so that a warm-up given in steps leaves room in a shortened one


def build_optimisation(
    model: SemanticSegmenter, others: nn.Module, settings: Settings, total_steps: int, fused: bool
) -> tuple[Optimizer, LRScheduler]:
    """The optimiser over the parameters of the model and of `others`, and the schedule to advance after each step."""
    section = without(GroupSettings, settings.config["optimizer"])
    if fused and section.get("_target_") is None and section.get("kind", "adamw") == "adamw":
        section.setdefault("fused", True)
    groups = _parameter_groups(model, others, settings.groups)
    optimizer = _build(_OPTIMIZERS, section, groups, lr=settings.groups.lr)
    schedule = _build(_SCHEDULES, settings.config["schedule"], optimizer, total_steps=total_steps)
    require(
        isinstance(schedule, LRScheduler) and not isinstance(schedule, ReduceLROnPlateau),
        f"A schedule is an LRScheduler that follows the step, which {type(schedule).__name__} is not. "
        "For one that follows a score, override configure_optimizers in a module._target_ of your own.",
    )
    return optimizer, schedule


def _parameter_groups(model: SemanticSegmenter, others: nn.Module, settings: GroupSettings) -> list[dict[str, Any]]:
    """By whether they lie in the backbone's blocks and whether they decay. The others come last and never decay."""
    in_blocks, undecayed = model.block_parameters(), model.undecayed_parameters()
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups.setdefault((name in in_blocks, settings.decay_all or name not in undecayed), []).append(parameter)
    placed = set(model.parameters())
    rest = [parameter for parameter in others.parameters() if parameter.requires_grad and parameter not in placed]
    return [
        {
            "params": parameters,
            "lr": settings.lr * (settings.block_lr_scale if in_block else 1),
            "weight_decay": settings.weight_decay if decays else 0.0,
        }
        for (in_block, decays), parameters in (*sorted(groups.items()), ((False, False), rest))
        if parameters
    ]


def _build(slot: Slot, section: Config, first: Any, **offered: Any) -> Any:
    accepted = inspect.signature(slot.locate(section)).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    offered = {key: value for key, value in offered.items() if key in accepted or (open_ended and key == "lr")}
    try:
        return slot.build({**offered, **section}, first)
    except InputError:
        raise
    except (ValueError, TypeError, IndexError) as error:  # how torch's classes refuse a value
        raise InputError(f"The {slot.section} settings cannot be used: {error}") from error


class Schedule(LRScheduler):
    """The built-in schedules, as pure functions of the step.

    One-cycle is torch's OneCycleLR, which cannot span a run of only a few steps. It runs from the share `first` of the
    peak rate to the share `last`, and lowers Adam's beta1 as the rate rises.
    """

    @checked
    def __init__(
        self,
        optimizer: Any,
        total_steps: int,
        name: Literal["one_cycle", "cosine", "step"] = "one_cycle",
        warmup: NonNegative = 0.1,
        milestones: tuple[Fraction, ...] = _MILESTONES,
        gamma: Positive = _GAMMA,
        first: Fraction = _FIRST,
        last: Fraction = _LAST,
    ) -> None:
        require(
            (name == "step" or (milestones, gamma) == (_MILESTONES, _GAMMA))
            and (name == "one_cycle" or (first, last) == (_FIRST, _LAST)),
            f"The schedule is {name}, but milestones and gamma need schedule=step, and first and last one_cycle.",
        )
        self.first, self.last = first, last
        self.total_steps, self.name, self.milestones, self.gamma = total_steps, name, milestones, gamma
        self.warmup = min(warmup, _LONGEST_WARMUP * total_steps) if warmup >= 1 else warmup * total_steps
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        """Return the share of the peak rate at `step`, counted from 0."""
        if self.name == "one_cycle":
            floor = self.first if step + 1 < self.warmup else self.last
            return floor + (1 - floor) * self._cycle(step)
        if step < self.warmup:
            return min((step + 1) / self.warmup, 1.0)
        if self.name == "cosine":
            return _cosine_fall((step - self.warmup) / (self.total_steps - self.warmup))
        return self.gamma ** sum(step >= round(milestone * self.total_steps) for milestone in self.milestones)

    def get_lr(self) -> list[Any]:
        step = min(self.last_epoch, self.total_steps - 1)
        if self.name == "one_cycle" and "betas" in self.optimizer.defaults:
            beta1, *others = self.optimizer.defaults["betas"]
            swing = _MOMENTUM_SWING * (1 - beta1) * (1 - 2 * self._cycle(step))
            for group in self.optimizer.param_groups:  # as torch's cyclic schedules do, in this same method
                group["betas"] = (max(beta1 + swing, 0.0), *others)
        return [peak * self.factor(step) for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def _cycle(self, step: int) -> float:
        """Rise from 0 to 1 over the warm-up, then fall to 0 at the last step."""
        peak = max(self.warmup - 1, 0)
        if step < peak:
            return 1 - _cosine_fall(step / peak)
        return _cosine_fall((step - peak) / (self.total_steps - 1 - peak)) if step > peak else 1.0


def _cosine_fall(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
