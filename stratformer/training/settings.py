"""The typed sections of a training config. Defaults live in configs/; here values are checked."""

import math
import multiprocessing
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stratformer._settings import reject_unknown, require_choice
from stratformer.errors import InputError

Config = Mapping[str, Any]
"""A composed and resolved config in plain containers."""

T = TypeVar("T")

_SECTIONS = (
    *("data", "model", "loss", "optimizer", "schedule", "validation"),
    *("tiling", "evaluation", "module", "loader", "trainer"),
)
_OPTIONAL_SECTIONS = ("instance_loss", "instances", "logger", "callbacks")


@dataclass
class RunSettings:
    run_dir: str | None
    seed: int
    resume: bool
    init_from: str | None
    checkpoint_every_steps: int | None
    compile: bool
    threads: int | None

    def __post_init__(self) -> None:
        expect(0 <= self.seed < 2**32, "seed", self.seed, "in 0..4294967295")
        _require_positive(self, "", "checkpoint_every_steps", "threads")


@dataclass
class LoaderSettings:
    workers: int | None
    start_method: str | None

    def __post_init__(self) -> None:
        expect(self.workers is None or self.workers >= 0, "loader.workers", self.workers, "0 or more")
        if self.start_method is not None:
            require_choice("loader.start_method", self.start_method, tuple(multiprocessing.get_all_start_methods()))


@dataclass
class OptimizerSettings:
    lr: float
    block_lr_scale: float
    weight_decay: float
    decay_all: bool
    betas: list[float]

    def __post_init__(self) -> None:
        for name in ("lr", "block_lr_scale", "weight_decay"):
            expect(0 <= getattr(self, name) < math.inf, f"optimizer.{name}", getattr(self, name), "0 or more")
        valid = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        expect(valid, "optimizer.betas", self.betas, "two numbers from 0 to below 1")


@dataclass
class ScheduleSettings:
    name: str
    warmup: float
    milestones: list[float]
    gamma: float

    def __post_init__(self) -> None:
        require_choice("schedule.name", self.name, ("one_cycle", "cosine", "step"))
        expect(self.warmup >= 0, "schedule.warmup", self.warmup, "a fraction of the run or a number of steps")
        fractions = all(0 < milestone <= 1 for milestone in self.milestones)
        expect(fractions, "schedule.milestones", self.milestones, "fractions of the run, such as [0.6,0.8]")
        _require_positive(self, "schedule.", "gamma")


@dataclass
class ValidationSettings:
    every_steps: int | None
    every_epochs: int | None
    monitor: str
    report: str
    max_points: int | None

    def __post_init__(self) -> None:
        _require_positive(self, "validation.", "every_steps", "every_epochs", "max_points")
        require_choice("validation.report", self.report, ("best", "last"))


@dataclass
class LoopSettings:
    """The keys of `trainer` that stratformer acts on itself. The others go to Lightning's Trainer."""

    max_steps: int | None
    max_epochs: int | None
    accumulate_grad_batches: int
    gradient_clip_val: float | None
    log_every_n_steps: int
    enable_progress_bar: bool

    def __post_init__(self) -> None:
        if self.max_steps == -1:  # Lightning's way to say "no limit"
            self.max_steps = None
        self.gradient_clip_val = self.gradient_clip_val or None
        _require_positive(self, "trainer.", *(name for name in _names(type(self)) if name != "enable_progress_bar"))
        if self.max_steps is None and self.max_epochs is None:
            raise InputError("The run has no length. Set trainer.max_steps or trainer.max_epochs.")


@dataclass
class WandbSettings:
    project: str
    entity: str | None
    name: str | None
    group: str | None
    tags: list[str]
    mode: str | None
    panel_scenes: int
    panel_points: int
    upload_best: bool

    def __post_init__(self) -> None:
        if self.mode is not None:
            require_choice("logger.wandb.mode", self.mode, ("online", "offline"))
        expect(self.panel_scenes >= 0, "logger.wandb.panel_scenes", self.panel_scenes, "0 or more")
        _require_positive(self, "logger.wandb.", "panel_points")


@dataclass
class Settings:
    run: RunSettings
    loader: LoaderSettings
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    validation: ValidationSettings
    loop: LoopSettings
    wandb: WandbSettings | None

    @classmethod
    def from_config(cls, config: Config) -> "Settings":
        reject_unknown(config, [*_names(RunSettings), *_SECTIONS, *_OPTIONAL_SECTIONS], "")
        for name in (*_SECTIONS, *(name for name in _OPTIONAL_SECTIONS if config.get(name))):
            expect(isinstance(config.get(name), Mapping), name, config.get(name), "a group of settings")
        # Paths stay away from OmegaConf, which would look for interpolations in them.
        paths = {name: None if config.get(name) is None else str(config[name]) for name in ("run_dir", "init_from")}
        run = typed(
            RunSettings, {name: None if name in paths else config.get(name) for name in _names(RunSettings)}, ""
        )
        run.run_dir, run.init_from = paths.values()
        loader = {key: value for key, value in config["loader"].items() if key != "_target_"}
        wandb = (config.get("logger") or {}).get("wandb")
        return cls(
            run,
            typed(LoaderSettings, loader, "loader."),
            typed(OptimizerSettings, config["optimizer"], "optimizer."),
            typed(ScheduleSettings, config["schedule"], "schedule."),
            typed(ValidationSettings, config["validation"], "validation."),
            typed(LoopSettings, {name: config["trainer"].get(name) for name in _names(LoopSettings)}, "trainer."),
            wandb and typed(WandbSettings, wandb, "logger.wandb."),
        )


def lightning_arguments(config: Config) -> dict[str, Any]:
    """Return the keys of `trainer` that are not `LoopSettings`."""
    return {key: value for key, value in config["trainer"].items() if key not in _names(LoopSettings)}


def typed(schema: type[T], section: Config, prefix: str) -> T:
    """Convert a config section, whose keys start with `prefix` on the command line, to the dataclass `schema`."""
    if not isinstance(section, Mapping):
        raise InputError(f"{prefix[:-1]} is a group of settings. Set one of them, such as {prefix}{_names(schema)[0]}.")
    reject_unknown(section, _names(schema), prefix)
    node = OmegaConf.structured(schema)
    for key, value in section.items():
        try:
            node[key] = value
        except OmegaConfBaseException as error:
            raise InputError(f"{prefix}{key}={value} cannot be used: {str(error).splitlines()[0]}.") from error
    if missing := OmegaConf.missing_keys(node):
        raise InputError(f"The setting {prefix}{min(missing)} is missing.")
    return schema(**cast(dict[str, Any], OmegaConf.to_container(node)))


def expect(valid: bool, key: str, value: object, expected: str) -> None:
    if not valid:
        raise InputError(f"{key} must be {expected}, not {value}.")


def _require_positive(settings: object, prefix: str, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        expect(value is None or value > 0, prefix + name, value, "above 0")


def _names(schema: Any) -> list[str]:
    return [field.name for field in fields(schema)]
