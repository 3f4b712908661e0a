"""The one way to declare and check settings: as annotations, which pydantic enforces.

A mistake becomes a `SettingError` that spells the setting as a user types it, such as `data.voxel_size`.
"""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import BeforeValidator, Field, ValidationError
from typing_extensions import dataclass_transform

from stratformer.errors import InputError

_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)
_SECTION = "\0"  # stands in a message for the section's name


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_switch)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_a_switch)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_switch)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_a_switch)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_switch)]


class SettingError(InputError):
    """A mistake in a setting, whose section may become known only further out."""

    def __init__(self, text: str, section: str = "") -> None:
        super().__init__(text, section)

    def __str__(self) -> str:
        text, section = self.args
        return str(text.replace(_SECTION, section and f"{section}."))


@contextmanager
def in_section(section: str) -> Iterator[None]:
    """Put `section` before the name of a setting that is refused in this block."""
    try:
        yield
    except SettingError as error:
        text, inner = error.args
        raise SettingError(text, ".".join(filter(None, (section, inner)))) from None


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def settings(section: str = "") -> Callable[[type[_T]], type[_T]]:
    """Make a frozen dataclass whose fields are checked. Rules that span fields go into `__post_init__`."""

    def declare(cls: type[_T]) -> type[_T]:
        declared: Any = pydantic.dataclasses.dataclass(cls, frozen=True, config=_CONFIG)
        declared.__init__ = _explaining(declared.__init__, list(declared.__dataclass_fields__), section)
        return declared

    return declare


def checked(function: _Function) -> _Function:
    """Check a function's or a constructor's arguments against their annotations."""
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    return _explaining(pydantic.validate_call(config=_CONFIG)(function), names, "")


def require(condition: object, message: str) -> None:
    """For a rule that no annotation can state."""
    if not condition:
        raise InputError(message)


def reject_unknown(given: Collection[str], known: Collection[str], section: str = "") -> None:
    """Refuse a key that nothing would read: Hydra accepts any key from an experiment file or after `+`."""
    for key in given:
        if key not in known:
            near = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean '{_SECTION}{near[0]}'?" if near else f"The settings there are {', '.join(known)}."
            raise SettingError(f"There is no setting '{_SECTION}{key}'. {hint}", section)


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The entries of nested dicts by their dotted names."""
    flat = {}
    for key, value in node.items():
        nested = isinstance(value, Mapping) and value
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat


def map_leaves(change: Callable[[Any, str], Any], value: Any, name: str = "") -> Any:
    """A copy made of dicts and lists, with `change(leaf, its dotted name)` in place of all else."""
    if isinstance(value, Mapping):
        return {key: map_leaves(change, item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [map_leaves(change, item, name) for item in value]
    return change(value, name)


def _explaining(function: Any, names: list[str], section: str) -> Any:
    @functools.wraps(function)
    def call(*positional: Any, **keywords: Any) -> Any:
        try:
            return function(*positional, **keywords)
        except ValidationError as error:
            problems = error.errors()
        # Out here pydantic's error is not chained to ours, which a Dask worker could then not pickle.
        if isinstance(cause := problems[0].get("ctx", {}).get("error"), InputError):
            raise cause
        if any(problem["type"] == "unexpected_keyword_argument" for problem in problems):
            reject_unknown(keywords, names, section)
        raise SettingError(_describe(problems, [*["self"] * _counts_self(function), *names]), section)

    return call


def _counts_self(function: Any) -> bool:
    """pydantic names a positional argument by its place, where a method's `self` counts but not a dataclass's."""
    return hasattr(function, "raw_function") and "self" in inspect.signature(function).parameters


def _describe(problems: list[Any], by_position: list[str]) -> str:
    first = problems[0]
    head, *rest = first["loc"] or ("",)
    name = by_position[head] if isinstance(head, int) and head < len(by_position) else str(head)
    # The other parts of a location name the members of a union, which mean nothing to a user.
    name += "".join(f"[{part}]" for part in rest if isinstance(part, int))
    if first["type"].startswith("missing") and not rest:
        return f"{_SECTION}{name} is not set."
    reasons = (problem["msg"] for problem in problems if problem["loc"][:1] == first["loc"][:1])
    wording = (reason.removeprefix("Value error, ").replace("Input should", "it must") for reason in reasons)
    return f"{_SECTION}{name}={first['input']!r} cannot be used: {', or '.join(dict.fromkeys(wording))}."
