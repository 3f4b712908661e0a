"""The arguments of a command that Hydra configures."""

import argparse
from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from stratformer.training.config import command
from stratformer.training.config.overrides import escaped, literal_path, options, split_override  # noqa: F401


def hydra_parser(name: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    """Its `parse_intermixed_args` gives `overrides`, `multirun` and `config_dir`."""
    parser = argparse.ArgumentParser(
        f"stratformer {name}", None, description, epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-m", "--multirun", action="store_true", help="run each value of KEY=A,B in OUT/0, OUT/1, ...")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder of your own config groups and modules")
    return parser


def compose(config_name: str, overrides: Sequence[str]) -> Any:
    """Until its callers have moved to `command.compose`."""
    config = command.compose(config_name, overrides)
    for section, key in ((config, "run_dir"), (config, "checkpoint"), (config["data"], "root")):
        if section.get(key):
            section[key] = escaped(section[key])
    return OmegaConf.create(config)
