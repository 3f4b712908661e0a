"""Overrides as they are typed, and as Hydra's grammar needs them."""

import os
from importlib.resources import files

from hydra.core.override_parser.types import Quote, QuotedString

from stratformer._yaml import escaped
from stratformer.errors import InputError

# Hydra's grammar rejects or rewrites many characters that paths hold, so the values of these keys are quoted for it.
PATH_KEYS = ("data.root", "data.cache_dir", "run_dir", "checkpoint", "init_from")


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


def quoted(text: str | None) -> str:
    return "null" if text is None else QuotedString(escaped(text), Quote.single).with_quotes()


def options(group: str) -> list[str]:
    """Return the names of the shipped configs in `group`."""
    folder = files("stratformer.configs").joinpath(group)
    names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else []
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml") and not name.startswith("_"))
