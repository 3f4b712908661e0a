"""Compose a command's config with Hydra: literal paths, experiments from anywhere, and short messages for mistakes."""

import difflib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stratformer.errors import InputError

# Hydra's grammar rejects or rewrites many characters that paths hold, so the values of these keys never reach it.
PATH_KEYS = ("data.root", "data.cache_dir", "run_dir", "checkpoint", "init_from")

_CONFIG_PACKAGE = "stratformer.configs"
_OWN_EXPERIMENT = "_file"


def compose(config_name: str, overrides: Sequence[str]) -> DictConfig:
    """Compose configs/`config_name`.yaml with the command line's `overrides`, and check that it resolves.

    The values of `PATH_KEYS` are taken literally, and `experiment=` is a shipped name or the path of a YAML file.
    """
    paths, for_hydra = {}, []
    for override in overrides:
        key, value = split_override(override)
        if key in PATH_KEYS:
            paths[key] = literal_path(value)
        elif key == "experiment" and (path := experiment_file(value)):
            _register_experiment(path)
            for_hydra.append(f"experiment={_OWN_EXPERIMENT}")
        elif value == "null" and options(key):  # Hydra takes null for a group in files, but not on the command line
            for_hydra.append(f"~{key}")
        elif key in ("hydra/launcher", "hydra/sweeper"):
            raise InputError(f"{key} is not supported: --multirun runs one job after another on this machine.")
        elif key in ("hydra.run.dir", "hydra.sweep.dir"):
            print(f"warning: {key} has no effect. Files go to run_dir.", file=sys.stderr)
        else:
            for_hydra.append(override)
    with hydra.initialize_config_module(_CONFIG_PACKAGE, version_base="1.3"):
        try:
            config = hydra.compose(config_name, for_hydra)
            for key, text in paths.items():
                _set_path(config, key, text)
            OmegaConf.to_container(config, resolve=True)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise InputError(_explain(error, config_name, for_hydra)) from error
    return config


def split_override(override: str) -> tuple[str, str]:
    """Return an override's key, without Hydra's `+` prefixes, and its value as typed."""
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise InputError(f"'{override}' is not of the form KEY=VALUE. If it is part of a path, quote the whole path.")
    return key.lstrip("+"), value


def literal_path(value: str) -> str | None:
    """Return the path as typed, apart from `null`, a leading `~` and the quotes that Hydra's users add by habit."""
    if value in ("", "null"):
        return None
    if len(value) > 2 and value[0] == value[-1] and value[0] in "'\"" and not os.path.exists(value):
        value = value[1:-1]
    return value if os.path.exists(value) else os.path.expanduser(value)


def experiment_file(value: str) -> Path | None:
    """Return the file that `experiment=value` names, or None if it is the name of a shipped experiment."""
    text = literal_path(value)
    if text is None or text in options("experiment"):
        return None
    path = Path(text)
    if path.is_file():
        return path
    if path.suffix.lower() in (".yaml", ".yml") or len(path.parts) > 1:
        raise InputError(f"The experiment file {path} does not exist.")
    raise InputError(f"There is no experiment '{text}'. {_choices(text, options('experiment'))} A YAML file works too.")


def options(group: str) -> list[str]:
    """Return the names of the shipped configs in `group`."""
    folder = files(_CONFIG_PACKAGE).joinpath(group)
    names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else []
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml") and not name.startswith("_"))


def expand_sweep(overrides: Sequence[str]) -> Iterator[list[str]]:
    """Yield the overrides of each run of a sweep in Hydra's syntax, such as `seed=1,2` or `seed=range(3)`."""
    if not overrides:
        yield []
        return
    for first in _sweep_values(overrides[0]):
        for rest in expand_sweep(overrides[1:]):
            yield [first, *rest]


def _sweep_values(override: str) -> list[str]:
    key, value = split_override(override)
    if key in PATH_KEYS or (key == "experiment" and os.path.isfile(literal_path(value) or "")):
        return [override]
    if key == "experiment":
        return [f"experiment={name}" for name in value.split(",")]
    try:
        parsed = OverridesParser.create().parse_override(override)
        if not parsed.is_sweep_override():
            return [override]
        return [f"{parsed.get_key_element()}={choice}" for choice in parsed.sweep_string_iterator()]
    except (HydraException, AssertionError) as error:
        raise InputError(f"Cannot sweep over '{override}'. Use a list such as KEY=1,2 or KEY=range(3).") from error


def _register_experiment(path: Path) -> None:
    """Offer the file to Hydra as one more experiment, so that it may lie anywhere and extend a shipped one."""
    try:
        node = OmegaConf.create(path.read_text(encoding="utf-8-sig"))
    except (yaml.YAMLError, UnicodeDecodeError, OmegaConfBaseException, AssertionError) as error:
        raise InputError(f"The experiment file {path} is not valid YAML: {error}") from error
    if not isinstance(node, DictConfig):
        raise InputError(f"The experiment file {path} must hold `key: value` pairs.")
    if _is_run_config(node):  # it is complete, so the default groups' keys must not leak into it
        node.defaults = [{f"override /{group}": None} for group in ("data", "model", "logger")]
    ConfigStore.instance().store(_OWN_EXPERIMENT, node, group="experiment", package="_global_")


def _is_run_config(node: DictConfig) -> bool:
    return "defaults" not in node and all(key in node for key in ("run_dir", "module", "data", "model", "logger"))


def _set_path(config: DictConfig, key: str, path: str | None) -> None:
    if key not in _keys(OmegaConf.to_container(config)):
        raise InputError(f"This command has no setting '{key}'.")
    escaped = path and re.sub(r"(\\*)\$\{", r"\1\1\\${", path)
    OmegaConf.update(config, key, escaped)


def _explain(error: Exception, config_name: str, overrides: list[str]) -> str:
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read '{error.override}'. Write KEY=VALUE, and quote a value with special signs: \"KEY='VALUE'\"."
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return f"There is no {group or 'config'} '{name}'. {_choices(name, options(group))}"
    if unknown := re.match(r"Could not override '([^']+)'", text):
        return _explain_unknown_key(unknown[1], config_name, overrides)
    if ambiguous := re.match(r"Ambiguous value for argument '(.+)'", text):
        return f"'{ambiguous[1]}' holds a comma. Write a list as KEY=[a,b], or add --multirun for one run per value."
    if "Sweep parameters" in text:
        return f"{text.splitlines()[0]} Add --multirun for one run per value."
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    key = getattr(cause, "full_key", None)
    lines = dict.fromkeys([text.splitlines()[0], str(cause).strip().splitlines()[0]])
    return ": ".join(lines) + (f" (at {key})" if key else "")


def _explain_unknown_key(key: str, config_name: str, overrides: list[str]) -> str:
    groups = [override for override in overrides if options(split_override(override)[0].partition("@")[0])]
    try:
        known = _keys(OmegaConf.to_container(hydra.compose(config_name, groups)))
    except HydraException:
        known = []
    known += [group for group in ("experiment", "model/backbone") if config_name == "train"]
    last = key.rpartition(".")[2]
    near = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
    near = near or [name for name in known if name.rpartition(".")[2] == last]
    near = near or difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean '{near[0]}'?" if near else "--help lists the settings."
    return f"There is no setting '{key}'. {hint} To add a new key, write +{key}=VALUE."


def _keys(node: Any, prefix: str = "") -> list[str]:
    """Return the dotted name of every entry of nested dicts."""
    if not isinstance(node, dict):
        return []
    return [name for key, value in node.items() for name in (f"{prefix}{key}", *_keys(value, f"{prefix}{key}."))]


def _choices(name: str, choices: list[str]) -> str:
    near = difflib.get_close_matches(name, choices, n=1)
    return (f"Did you mean '{near[0]}'? " if near else "") + f"The choices are {', '.join(choices)}."
