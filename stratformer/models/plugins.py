"""A user's own classes inside a model's plain arguments: `{"_target_": "module.Class", **options}`."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stratformer.errors import InputError

TARGET = "_target_"


def factory(description: Mapping[str, Any], role: str) -> Callable[..., Any]:
    """The class that `description` names, with its options filled in."""
    if not isinstance(description, Mapping) or not isinstance(description.get(TARGET), str):
        raise InputError(f"{role} must be a mapping such as {{{TARGET}: my_module.MyClass}}, got {description!r}")
    options = dict(description)
    name = options.pop(TARGET)
    try:
        target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"cannot import the {role} {name} ({error}); install its package or add its folder to PYTHONPATH"
        ) from error
    return functools.partial(build, target, f"the {role} {name}", **options)


def build(target: Callable[..., Any], role: str, /, **arguments: Any) -> Any:
    """`target(**arguments)`, where a missing or unknown argument is the user's mistake."""
    try:
        inspect.signature(target).bind(**arguments)
    except TypeError as error:
        raise InputError(f"{role} cannot be built from {', '.join(arguments) or 'no arguments'}: {error}") from error
    return target(**arguments)


def named_classes(arguments: Any) -> list[str]:
    """Every class that building a model from these arguments would import."""
    if isinstance(arguments, Mapping):
        own = [str(arguments[TARGET])] if TARGET in arguments else []
        return own + named_classes(list(arguments.values()))
    if isinstance(arguments, list | tuple):
        return [name for value in arguments for name in named_classes(value)]
    return []


def plain(value: Any) -> Any:
    """A copy made of dicts and lists, which a checkpoint can hold whatever containers the caller used."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
