"""The one loader for YAML that users write. Aliases let a few lines stand for billions of values, so it has limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from stratformer.errors import InputError
from stratformer.settings import map_leaves

MAX_BYTES = 16 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 50


def load_yaml(path: str | Path) -> Any:
    try:
        with open(path, "rb") as file:
            return parse_yaml(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def parse_yaml(text: str | bytes, source: str) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(f"{source} is larger than {MAX_BYTES >> 20} MiB, the limit for a YAML file.")
    try:
        _measure(text, source)
        return yaml.safe_load(text)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # The second is for what looks like a date, such as 2024-31-12.
        raise InputError(f"{source} is not valid YAML: {error}") from error


def escaped(value: Any) -> Any:
    """Text, or settings that hold some, in which OmegaConf takes no `${` for an interpolation."""
    return map_leaves(lambda leaf, _: re.sub(r"(\\*)\$\{", r"\1\1\\${", leaf) if isinstance(leaf, str) else leaf, value)


def _measure(text: str | bytes, source: str) -> None:
    """Counts the values that the document expands to, without building any."""
    total = 0
    sizes: dict[str | None, int] = {}
    starts: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES + 1  # until it ends, for one that holds itself
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = starts.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = size = 1 + len(event.value) // 1000
            total += size
        if total > MAX_VALUES or len(starts) > MAX_DEPTH:
            raise InputError(
                f"{source} expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels, the limits for a YAML "
                "file. Look for aliases (*name) that repeat one another, or list files by folder or pattern."
            )
