"""Checks for settings that arrive as plain dicts, from a config or a checkpoint."""

from numbers import Integral, Real
from typing import Any

from stratformer.errors import InputError


def require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    require(value in choices, f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}.")


def require_counts(**values: Any) -> None:
    for name, value in values.items():
        require(isinstance(value, Integral) and int(value) > 0, f"{name} must be a positive integer, got {value!r}.")


def require_between(low: float, high: float, **values: Any) -> None:
    for name, value in values.items():
        inside = isinstance(value, Real) and low <= float(value) <= high
        require(inside, f"{name} must be a number from {low} to {high}, got {value!r}.")
