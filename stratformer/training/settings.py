"""The sections of a training config that the loop itself reads. Defaults live in configs/; here values are checked."""

import multiprocessing
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from stratformer.settings import Count, Fraction, NonNegative, Positive, Whole, reject_unknown, require, settings

Config = Mapping[str, Any]
"""A composed and resolved config in plain containers."""

Text = Annotated[str, BeforeValidator(str)]  # YAML reads a name such as 2024 as a number

_SECTIONS = (
    *("data", "model", "loss", "optimizer", "schedule", "validation"),
    *("tiling", "evaluation", "module", "loader", "trainer"),
)
_OPTIONAL_SECTIONS = ("instance_loss", "instances", "finetuning", "logger", "callbacks")


@settings()
class RunSettings:
    config_version: Literal[2]
    run_dir: Text | None
    seed: Whole
    resume: bool
    init_from: Text | None
    allow_import: bool
    checkpoint_every_steps: Count | None
    checkpoint_every_minutes: Positive | None
    compile: bool
    threads: Count | None


@settings("loader")
class LoaderSettings:
    workers: Whole | None
    start_method: Literal[tuple(multiprocessing.get_all_start_methods())] | None  # type: ignore[valid-type]


@settings("optimizer")
class GroupSettings:
    """The keys of `optimizer` that shape the parameter groups. The others go to the optimiser's class."""

    lr: NonNegative
    block_lr_scale: NonNegative
    weight_decay: NonNegative
    decay_all: bool


@settings("finetuning")
class FinetuningSettings:
    lr_scale: Positive | None = None
    warmup: NonNegative | None = None


@settings("validation")
class ValidationSettings:
    every_steps: Count | None
    every_epochs: Count | None
    monitor: str
    report: Literal["best", "last"] | None
    max_points: Count | None


@settings("trainer")
class LoopSettings:
    """The keys of `trainer` that stratformer translates or acts on itself. The others go to Lightning as they are."""

    accelerator: str
    devices: Count | list[Whole] | Literal[-1, "auto"] | None
    num_nodes: Count | None
    max_steps: Count | Literal[-1] | None
    max_epochs: Count | Literal[-1] | None
    accumulate_grad_batches: Count
    gradient_clip_val: NonNegative | None
    enable_progress_bar: bool
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"] = "auto"
    val_check_interval: Count | Fraction | None = None
    check_val_every_n_epoch: Count | None = None

    def __post_init__(self) -> None:
        endless = {self.max_steps, self.max_epochs} <= {None, -1}
        require(not endless, "The run has no length. Set trainer.max_steps or trainer.max_epochs.")


@settings("logger.wandb")
class WandbSettings:
    project: Text | None = None
    entity: Text | None = None
    name: Text | None = None
    group: Text | None = None
    tags: tuple[Text, ...] = ()
    mode: Literal["online", "offline"] | None = None
    panel_scenes: Whole | None = None
    panel_points: Count = 10_000
    upload_best: bool = False


@dataclass(frozen=True)
class Settings:
    """The checked settings, beside the `config` that they come from."""

    config: Config
    run: RunSettings
    loader: LoaderSettings
    groups: GroupSettings
    finetuning: FinetuningSettings
    validation: ValidationSettings
    loop: LoopSettings
    wandb: WandbSettings | None

    @classmethod
    def from_config(cls, config: Config) -> "Settings":
        reject_unknown(config, [*_names(RunSettings), *_SECTIONS, *_OPTIONAL_SECTIONS])
        for name in (*_SECTIONS, *filter(config.get, _OPTIONAL_SECTIONS)):
            require(isinstance(config.get(name), Mapping), f"{name} is a group of settings, not {config.get(name)!r}.")
        wandb = (config.get("logger") or {}).get("wandb")
        require(isinstance(wandb, Mapping | None), f"logger.wandb is a group of settings, not {wandb!r}.")
        return cls(
            config,
            _pick(RunSettings, config),
            LoaderSettings(**{key: value for key, value in config["loader"].items() if key != "_target_"}),
            _pick(GroupSettings, config["optimizer"]),
            FinetuningSettings(**config.get("finetuning") or {}),
            ValidationSettings(**config["validation"]),
            _pick(LoopSettings, config["trainer"]),
            None if wandb is None or "_target_" in wandb else WandbSettings(**wandb),
        )

    def finetuned(self, gentle: FinetuningSettings) -> "Settings":
        """With the rate and warm-up for weights that are trained already."""
        schedule = dict(self.config["schedule"])
        if gentle.warmup is not None and schedule.get("_target_") is None:
            schedule["warmup"] = gentle.warmup
        groups = replace(self.groups, lr=self.groups.lr * (gentle.lr_scale or 1))
        return replace(self, config={**self.config, "schedule": schedule}, groups=groups)


def without(schema: type, section: Config) -> dict[str, Any]:
    """The entries of `section` that `schema` does not take."""
    return {key: value for key, value in section.items() if key not in _names(schema)}


def _pick(schema: Any, section: Config) -> Any:
    return schema(**{key: value for key, value in section.items() if key in _names(schema)})


def _names(schema: Any) -> list[str]:
    return [field.name for field in fields(schema)]
