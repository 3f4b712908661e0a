"""Experiment files: a user's own, and the config.yaml that a run has left."""

import copy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stratformer._yaml import escaped, load_yaml
from stratformer.errors import InputError
from stratformer.settings import flatten, require

CONFIG_VERSION = 2

_OF_A_RUN = ("run_dir", "module", "data", "model", "logger")
_GROUPS = ("data", "model", "logger", "optimizer", "schedule")
_OF_ANY_OPTIMIZER = ("lr", "block_lr_scale", "weight_decay", "decay_all")
_RIVALS = {
    "optimizer.lr": "finetuning.lr_scale",
    "schedule.warmup": "finetuning.warmup",
    "trainer.max_epochs": "trainer.max_steps",
    "validation.every_epochs": "validation.every_steps",
}


class LimitedFolder(FileConfigSource):
    """A --config-dir, whose files are held to the limits of an experiment file, and whose experiments count as one."""

    @staticmethod
    def scheme() -> str:
        return "limited"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        content = load_yaml(path) if path.is_file() else None
        result = super().load_config(config_path)
        if config_path.startswith("experiment/") and isinstance(content, dict):
            give_way(cast(DictConfig, result.config), flatten(content))
        return result


SourcesRegistry.instance().register(LimitedFolder)


def read_experiment(path: Path, overridden: Collection[str]) -> DictConfig:
    """`overridden` holds the keys and groups that the command line sets."""
    require(path.is_file(), f"The experiment file {path} does not exist.")
    content = load_yaml(path)  # within limits, which OmegaConf does not have
    require(isinstance(content, dict | None), f"The experiment file {path} must hold `key: value` pairs.")
    try:
        if content and "defaults" not in content and all(key in content for key in _OF_A_RUN):
            return _repeating(upgraded(content), overridden)
        with path.open("rb") as file:
            node = cast(DictConfig, OmegaConf.load(file))
        give_way(node, flatten(content or {}))
        return node
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"The experiment file {path} is not valid YAML: {error}") from error


def give_way(config: DictConfig, chosen: Mapping[str, Any]) -> None:
    """Switch off the inherited settings that would overrule those that the user has `chosen`."""
    for key, rival in _RIVALS.items():
        is_on = config.get(rival.partition(".")[0], {}) is not None
        if is_on and str(chosen.get(key)) not in ("None", "null", "-1") and rival not in chosen:
            OmegaConf.update(config, rival, None, force_add=True)


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """A run's config, or a part of it, in today's version. What were only the defaults of its day give way."""
    version, config = config.get("config_version", 1), copy.deepcopy(config)
    require(version in range(1, CONFIG_VERSION + 1), "This config.yaml is from a newer stratformer. Upgrade.")
    if version == 1:
        wandb = (config.get("logger") or {}).get("wandb") or {}
        olds = ((wandb, "panel_scenes", 2), (wandb, "project", "stratformer"), (config["validation"], "report", "best"))
        for section, key, old in (*olds, (config["data"], "up_axis", "z")):
            if section.get(key) == old:
                section[key] = None
        config["optimizer"] = {"kind": "adamw", **config["optimizer"]}
        if config.get("init_from"):
            config["finetuning"] = {"lr_scale": None, "warmup": None}
    return config


def _repeating(config: dict[str, Any], overridden: Collection[str]) -> DictConfig:
    """It is complete, so no default group may leak into it; but it must not undo a group that the user has chosen."""
    for group in ("data", "model"):
        require(group not in overridden, f"A run's config.yaml fixes the group {group}. Set its keys, or edit a copy.")
    for group in {"logger", "schedule"} & set(overridden):
        del config[group]
    if "optimizer" in overridden:
        config["optimizer"] = {key: config["optimizer"][key] for key in _OF_ANY_OPTIMIZER}
    if "trainer" in overridden:
        del config["trainer"]["accelerator"], config["trainer"]["precision"]
    return OmegaConf.create({"defaults": [{f"override /{group}": None} for group in _GROUPS], **escaped(config)})
