"""Experiment files: a user's own, and the config.yaml that a run has left."""

from collections.abc import Collection
from pathlib import Path

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stratformer.errors import InputError
from stratformer.settings import require

_GROUPS = ("data", "model", "logger")


def read_experiment(path: Path, overridden: Collection[str]) -> DictConfig:
    require(path.is_file(), f"The experiment file {path} does not exist.")
    try:
        node = OmegaConf.create(path.read_text(encoding="utf-8-sig"))
    except (yaml.YAMLError, UnicodeDecodeError, OmegaConfBaseException, AssertionError) as error:
        raise InputError(f"The experiment file {path} is not valid YAML: {error}") from error
    require(isinstance(node, DictConfig), f"The experiment file {path} must hold `key: value` pairs.")
    if "defaults" not in node and all(key in node for key in ("run_dir", "module", "data", "model", "logger")):
        node.defaults = [{f"override /{group}": None} for group in _GROUPS]
    return node
