"""Writes an experiment as commented YAML."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from stratformer._files import write_text
from stratformer.data.inspection.experiment import Experiment
from stratformer.errors import InputError

_HEAD = "# @package _global_\n# Written by `stratformer inspect` ({checksum:08x}). Edit it freely.\n"
_LINE_WIDTH = 110


def check_replaceable(path: Path) -> None:
    """A file from an earlier inspection may be replaced, unless someone has edited it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the experiment's file name with -o.")
    if path.exists():
        text = path.read_text(encoding="utf-8", errors="replace")
        if text != _signed(text.split("\n", 2)[-1]):
            raise InputError(f"{path} exists and holds someone's own work. Pass --overwrite, or another name with -o.")


def write_experiment(path: Path, experiment: Experiment) -> None:
    write_text(path, _signed("\n".join(_lines(experiment.settings, experiment.reasons)) + "\n"))


def _signed(body: str) -> str:
    return _HEAD.format(checksum=zlib.crc32(body.encode())) + body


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
    text = yaml.safe_dump([_literal(value)], default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**30)
    return text.strip()[1:-1]


def _literal(value: Any) -> Any:
    """Keeps OmegaConf from taking a ``${`` in a file or class name for a reference."""
    if isinstance(value, Mapping):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
