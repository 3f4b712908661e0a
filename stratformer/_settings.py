"""Checks for settings that arrive as plain dicts, from a config or a checkpoint."""

import difflib
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from stratformer.errors import InputError


def require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def reject_unknown(section: Collection[str], known: Collection[str], prefix: str) -> None:
    """Refuse a key that nothing would read: Hydra accepts any key from an experiment file or after `+`."""
    for key in section:
        if key not in known:
            near = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean '{prefix}{near[0]}'?" if near else f"The settings there are {', '.join(known)}."
            raise InputError(f"There is no setting '{prefix}{key}'. {hint}")


def require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    require(value in choices, f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}.")


def require_counts(**values: Any) -> None:
    for name, value in values.items():
        require(isinstance(value, Integral) and int(value) > 0, f"{name} must be a positive integer, got {value!r}.")


def require_between(low: float, high: float, **values: Any) -> None:
    for name, value in values.items():
        inside = isinstance(value, Real) and low <= float(value) <= high
        require(inside, f"{name} must be a number from {low} to {high}, got {value!r}.")
