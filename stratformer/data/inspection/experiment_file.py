"""Writes an experiment as commented YAML."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from stratformer._files import write_text
from stratformer._yaml import escaped, load_yaml
from stratformer.data.inspection.experiment import Experiment
from stratformer.errors import InputError

_HEAD = "# @package _global_\n# Written by `stratformer inspect`. Edit it freely.\n"
_LINE_WIDTH = 110


def write_experiment(path: Path, experiment: Experiment) -> None:
    write_text(path, _HEAD + "\n".join(_lines(experiment.settings, experiment.reasons)) + "\n")


def earlier_splits(output: Path, root: Path) -> dict[str, list[str]]:
    """The files of each split in the experiments for `root` that lie beside `output` or in the working folder."""
    splits: dict[str, list[str]] = {}
    for path in {*output.parent.glob("*.yaml"), *Path().glob("*.yaml")}:
        with suppress(InputError, AttributeError, KeyError, TypeError):  # not an experiment, or one without lists
            data = load_yaml(path)["data"]
            if path == output or data["root"] == escaped(str(root.resolve())):
                for split, listed in data["dataset"]["splits"].items():
                    entries = [listed] if isinstance(listed, str) else listed or []
                    splits.setdefault(split, []).extend(str(entry).replace("\\${", "${") for entry in entries)
    return splits


def _lines(settings: Mapping[str, Any], reasons: Mapping[str, str], prefix: str = "") -> Iterator[str]:
    indent = "  " * prefix.count(".")
    for key, value in settings.items():
        comment = f"  # {reasons[prefix + key]}" if prefix + key in reasons else ""
        short = len(_inline(value)) < _LINE_WIDTH - len(indent + key)
        if not prefix and key != "defaults":
            yield ""
        if isinstance(value, Mapping) and value and not (short and prefix.count(".") > 1):
            yield f"{indent}{key}:{comment}"
            yield from _lines(value, reasons, f"{prefix}{key}.")
        elif isinstance(value, list) and value and (not short or isinstance(value[0], Mapping)):
            yield f"{indent}{key}:{comment}"
            yield from (f"{indent}  - {_inline(item)}" for item in value)
        else:
            yield f"{indent}{key}: {_inline(value)}{comment}"


def _inline(value: Any) -> str:
    text = yaml.safe_dump([escaped(value)], default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**30)
    return text.strip()[1:-1]
