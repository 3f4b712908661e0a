"""Short messages for Hydra's errors."""

import difflib
import re
from typing import cast

from hydra.core.config_loader import ConfigLoader
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stratformer.settings import flatten
from stratformer.training.config.overrides import options, split_override


def explain(error: Exception, loader: ConfigLoader, config_name: str, overrides: list[str]) -> str:
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read '{error.override}'. Write KEY=VALUE, and quote a value with special signs: \"KEY='VALUE'\"."
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        choices = [choice for choice in loader.get_group_options(group) if not choice.startswith("_")]
        hint = "".join(f"Did you mean '{near}'? " for near in difflib.get_close_matches(name, choices, n=1))
        return f"There is no {group or 'config'} '{name}'. {hint}The choices are {', '.join(choices) or 'none'}."
    if unknown := re.match(r"Could not override '([^']+)'", text):
        groups = [override for override in overrides if options(split_override(override)[0].partition("@")[0])]
        return _unknown_key(unknown[1], _known_keys(loader, config_name, groups))
    if ambiguous := re.match(r"Ambiguous value for argument '(.+)'", text):
        return f"'{ambiguous[1]}' holds a comma. Write a list as KEY=[a,b], or add --multirun for one run per value."
    if "Sweep parameters" in text:
        return f"{text.splitlines()[0]} Add --multirun for one run per value."
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    key = getattr(cause, "full_key", None)
    lines = dict.fromkeys([text.splitlines()[0], str(cause).strip().splitlines()[0]])
    return ": ".join(lines) + (f" (at {key})" if key else "")


def _known_keys(loader: ConfigLoader, config_name: str, groups: list[str]) -> list[str]:
    try:
        config = cast(dict, OmegaConf.to_container(loader.load_configuration(config_name, groups, RunMode.MULTIRUN)))
    except HydraException:
        return []
    return [*config.pop("hydra")["runtime"]["choices"], *config, *flatten(config)]


def _unknown_key(key: str, known: list[str]) -> str:
    near = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
    near = near or [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    near = near or difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean '{near[0]}'?" if near else "--help lists the settings."
    return f"There is no setting '{key}'. {hint} To add a new key, write +{key}=VALUE."
